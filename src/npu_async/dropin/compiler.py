"""Builds the small native parts that need no torch, and keeps them in the cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from npu_async.errors import InputError


def compiled(source: Path, flags: Sequence[str], target: Path, what: str) -> Path:
    """Return the build of a source and the headers beside it, after making it if none is sound.

    Its name is the target's, with digests of the source and of its own bytes.
    """
    cache, suffix = target.parent, target.suffix
    sources = [source, *sorted(source.parent.glob("*.h"))]
    prefix = f"{target.stem}-{_digest(b''.join(path.read_bytes() for path in sources))}"
    for cached in cache.glob(f"{prefix}-*{suffix}"):
        if cached.stem == f"{prefix}-{_digest(cached.read_bytes())}":
            return cached
    compiler = shlex.split(os.environ.get("CXX", ""))
    compiler = compiler or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
    try:
        with tempfile.TemporaryDirectory(dir=cache) as work:
            built = Path(work, target.name)
            command = [*compiler, *flags, str(source), "-o", str(built), "-ldl", "-lpthread"]
            subprocess.run(command, check=True, capture_output=True, text=True)
            return built.replace(cache / f"{prefix}-{_digest(built.read_bytes())}{suffix}")
    except OSError as error:
        raise InputError(f"cannot build {what} in {cache}: {error}") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"{compiler[0]} cannot build {what}:\n{error.stderr}") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
