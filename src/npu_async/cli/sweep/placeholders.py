"""The words in a program's arguments that stand for something new in each of its runs."""

import socket
from collections.abc import Iterable
from pathlib import Path

from npu_async.analysis.explore.search import FREE_PORT, NEW_FOLDER
from npu_async.dropin.job.connection import LOOPBACK


def filled_in(words: Iterable[str], scratch: Path) -> tuple[str, ...]:
    """Return the words with a new folder within `scratch` for {tmp}, and a port for {port}."""
    empty = scratch / "tmp"
    empty.mkdir()
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = str(listener.getsockname()[1])
    return tuple(word.replace(NEW_FOLDER, str(empty)).replace(FREE_PORT, port) for word in words)
