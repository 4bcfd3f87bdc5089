"""Storage formats."""

from enum import IntEnum

from npu_async.device import formats
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


class _Named(IntEnum):
    """Prints a member as its name, as upstream's formats do."""

    def __str__(self) -> str:
        return self.name


# A class of its own, since checkpoints name it by this module.
_MEMBERS = {member.name: member.value for member in formats.Format}
Format = _Named("Format", _MEMBERS, module=__name__)  # type: ignore[call-arg,arg-type]
