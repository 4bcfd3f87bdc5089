"""The calls of CANN's runtime. Each returns an error code, after any other results."""

from typing import NoReturn

from npu_async.dropin import environment
from npu_async.errors import INVALID_DEVICE, NotEmulatedError


def get_device_count() -> tuple[int, int]:
    """Return the number of visible devices."""
    count = len(environment.visible().physical_ids)
    return count, 0 if count else INVALID_DEVICE


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    raise NotEmulatedError("acl.rt.memcpy")


def __getattr__(name: str) -> NoReturn:
    raise NotEmulatedError(f"acl.rt.{name}", may_be_a_typo=True)
