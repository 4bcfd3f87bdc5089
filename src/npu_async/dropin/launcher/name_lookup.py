"""c10d looks up the name of each store's address, and so asks a DNS server even about loopback."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore

_SOURCES = Path("/etc/nsswitch.conf")


def _look_in(sources: bytes) -> None:
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", sources)


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Meanwhile the whole process finds host names in /etc/hosts alone."""
    configured = _SOURCES.read_bytes() if _SOURCES.exists() else b""
    line = re.search(rb"^\s*hosts:([^#\n]+)", configured, re.MULTILINE)
    _look_in(b"files")
    try:
        yield
    finally:
        _look_in(line[1].strip() if line else b"files dns")


def reach_without_dns(host: str, port: int) -> None:
    """In a forked rank, for its launcher's store. That is listening, so no call takes long."""
    store: Any = TCPStore
    connect = store.__init__

    @functools.wraps(connect)
    def connect_quietly(self: object, *args: Any, **options: Any) -> None:
        given = dict(zip(("host_name", "port"), args, strict=False), **options)
        is_own = (given.get("host_name"), given.get("port")) == (host, port)
        with without_dns() if is_own else contextlib.nullcontext():
            connect(self, *args, **options)

    store.__init__ = connect_quietly
