"""What torch_npu's fused operators compute and refuse, in plain torch.

Each family has a file, and `catalog` lists them all. The names here are the public ones.
"""

import torch  # noqa: F401  First: within a job it imports torch_npu, which imports this package.

from npu_async.ops.activations import npu_swiglu
from npu_async.ops.attention_operators import npu_fusion_attention
from npu_async.ops.norms import npu_rms_norm
from npu_async.ops.rotary import npu_rotary_mul

__all__ = ["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]
