"""Where upstream loads ATB's operators on their first use."""

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def _register_atb_extensions() -> None:
    """Do nothing, since here they are registered as torch_npu is imported."""
