from torch_npu._not_emulated import stand_ins
from torch_npu.utils import _error_code as _error_code
from torch_npu.utils.serialization import save_async as save_async

__getattr__ = stand_ins(
    __name__,
    "get_cann_version npu_combine_tensors get_part_combined_tensor "
    "is_combined_tensor_valid FlopsCounter set_thread_affinity reset_thread_affinity",
)
