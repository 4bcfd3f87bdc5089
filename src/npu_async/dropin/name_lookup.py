"""Keeps c10d from asking a DNS server about loopback, as it looks up each store's address."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from npu_async import patches

_SOURCES = Path("/etc/nsswitch.conf")


def _look_in(sources: bytes) -> None:
    """Tell glibc where to look for host names, in the words of nsswitch.conf."""
    with contextlib.suppress(AttributeError):  # glibc only
        ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", sources)


@contextlib.contextmanager
def without_dns() -> Iterator[None]:
    """Have the whole process find host names in /etc/hosts alone meanwhile."""
    configured = _SOURCES.read_bytes() if _SOURCES.exists() else b""
    line = re.search(rb"^\s*hosts:([^#\n]+)", configured, re.MULTILINE)
    _look_in(b"files")
    try:
        yield
    finally:
        _look_in(line[1].strip() if line else b"files dns")


def reach_without_dns(host: str, port: int) -> None:
    """Have a rank of `--nproc` connect to its launcher's store with no DNS.

    That store is listening, so no such call takes long.
    """

    def quietly(connect: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(connect)
        def connect_quietly(self: object, *args: Any, **options: Any) -> None:
            given = dict(zip(("host_name", "port"), args, strict=False), **options)
            is_own = (given.get("host_name"), given.get("port")) == (host, port)
            with without_dns() if is_own else contextlib.nullcontext():
                connect(self, *args, **options)

        return connect_quietly

    patches.wrap("torch.distributed:TCPStore.__init__", quietly)
