"""CANN's Python module, as far as schedulers use it to find devices. It imports no torch."""

from types import SimpleNamespace
from typing import NoReturn

from npu_async.dropin import environment
from npu_async.errors import INVALID_DEVICE, NotEmulatedError


def _get_device_count() -> tuple[int, int]:
    """Return the number of visible devices, and an error code as every call of `acl` does."""
    count = len(environment.visible().physical_ids)
    return count, 0 if count else INVALID_DEVICE


class _Runtime(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise NotEmulatedError(f"acl.rt.{name}", may_be_a_typo=True)


rt = _Runtime(get_device_count=_get_device_count)


def get_soc_name() -> str:
    return environment.chip().name


def __getattr__(name: str) -> NoReturn:
    raise NotEmulatedError(f"acl.{name}", may_be_a_typo=True)
