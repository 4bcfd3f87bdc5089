"""Storage formats."""

from enum import IntEnum

from npu_async.device import formats


class _Named(IntEnum):
    def __str__(self) -> str:
        return self.name


# A class of its own, since checkpoints name it by this module.
Format = _Named("Format", {each.name: each.value for each in formats.Format}, module=__name__)  # type: ignore[call-arg,arg-type]
