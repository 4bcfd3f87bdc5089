"""`torch.npu.aclnn`, of which only the version is emulated."""

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def version() -> None:
    """Return None, as upstream does."""
