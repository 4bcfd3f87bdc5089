"""Mixed precision on the NPU."""

from torch_npu.npu.amp import common, sharded_grad_scaler  # noqa: F401
from torch_npu.npu.amp.autocast_mode import autocast, custom_bwd, custom_fwd
from torch_npu.npu.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]
