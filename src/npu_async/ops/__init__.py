"""What the device's operators compute and refuse: torch's own in `table`, fused ones in `catalog`.

As `npu.ops`, this package has each fused operator under torch_npu's name for it.
"""

from typing import Any

import torch  # noqa: F401  It comes first, since in a job it imports torch_npu, which imports this.

from npu_async.ops import catalog
from npu_async.ops.activations import npu_swiglu
from npu_async.ops.attention_operators import npu_fusion_attention
from npu_async.ops.norms import npu_rms_norm
from npu_async.ops.rotary import npu_rotary_mul

__all__ = ["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]
_FUSED = frozenset(row.name for row in catalog.operators())


def __getattr__(name: str) -> Any:
    if name not in _FUSED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return catalog.launchable(name)
