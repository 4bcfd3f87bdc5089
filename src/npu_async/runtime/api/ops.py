"""torch_npu's fused operators, as plain functions to launch."""

from npu_async.device.fused import npu_fusion_attention, npu_rms_norm, npu_rotary_mul, npu_swiglu

__all__ = ["npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"]
