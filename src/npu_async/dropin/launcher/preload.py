"""Imports what forked processes would each take seconds to import."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

_DYNAMO_CACHE = "torchinductor_*"


def preload(modules: Iterable[str]) -> None:
    """Leaves no folder behind, though importing torch's compiler makes one."""
    temporary = Path(tempfile.gettempdir())
    before = set(temporary.glob(_DYNAMO_CACHE))
    for module in modules:
        importlib.import_module(module)
    for folder in set(temporary.glob(_DYNAMO_CACHE)) - before:
        with contextlib.suppress(OSError):  # only if empty; torch makes it again when needed
            folder.rmdir()
