"""c10d looks up the name of each store's address, and so asks a DNS server even about loopback."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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


def reach_own_store_without_dns(host: str) -> None:
    """For the ranks that will be forked from this process."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(hostname: str, *args: Any, **options: Any) -> Any:
        with without_dns() if hostname == host else contextlib.nullcontext():
            return create(hostname, *args, **options)

    rendezvous._create_c10d_store = create_store
