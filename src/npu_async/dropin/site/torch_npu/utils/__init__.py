from torch_npu._not_emulated import stand_ins
from torch_npu.utils import _error_code as _error_code

__getattr__ = stand_ins(
    __name__,
    "get_cann_version save_async npu_combine_tensors get_part_combined_tensor "
    "is_combined_tensor_valid FlopsCounter set_thread_affinity reset_thread_affinity",
)
