"""`torch.npu.aclnn`, whose one switch is that of `torch.npu.conv`."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from torch_npu._not_emulated import stand_ins
from torch_npu.npu.npu_config import conv

__getattr__ = stand_ins(__name__)


def version() -> None:
    """Return None, as upstream does."""


def set_flags(_allow_hf32: bool | None = None) -> tuple[bool | None]:
    """Set the switch unless it is None, and return what it was."""
    before = conv.allow_hf32
    if _allow_hf32 is not None:
        conv.allow_hf32 = bool(_allow_hf32)
    return (before,)


@contextlib.contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    before = set_flags(allow_hf32)
    try:
        yield
    finally:
        set_flags(*before)


class AclnnModule(ModuleType):
    @property
    def allow_hf32(self) -> bool | None:
        return conv.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, is_allowed: object) -> None:
        set_flags(bool(is_allowed))


sys.modules[__name__].__class__ = AclnnModule
