"""The calls of CANN's runtime. Each returns an error code, after any other results."""

import ctypes
from typing import NoReturn

from npu_async.dropin import environment
from npu_async.errors import INVALID_DEVICE, NotEmulatedError

_INVALID_PARAM = 100000


def get_device_count() -> tuple[int, int]:
    """Return the number of visible devices."""
    count = len(environment.visible().physical_ids)
    return count, 0 if count else INVALID_DEVICE


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """Copy bytes between two addresses at once. As on hardware, it waits for no stream."""
    from npu_async.dropin.process.state import state  # which imports torch

    session = state.session()
    is_unmapped = any(map(session.memory.pools.is_unmapped, (dst, src)))
    if is_unmapped or not (dst and src and 0 <= count <= dest_max):
        return _INVALID_PARAM
    for device in tuple(session.process.devices.values()):
        if device.error is not None:
            return device.error.code.number
    if not session.process.job.run.shapes_only:  # where no segment has values
        ctypes.memmove(dst, src, count)
    return 0


def __getattr__(name: str) -> NoReturn:
    raise NotEmulatedError(f"acl.rt.{name}", may_be_a_typo=True)
