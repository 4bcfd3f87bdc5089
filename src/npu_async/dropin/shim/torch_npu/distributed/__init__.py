"""What torch_npu offers beside `torch.distributed`."""

from torch.distributed import _make_nccl_premul_sum as _make_hccl_premul_sum  # noqa: F401

from torch_npu._C._distributed_c10d import _is_support_hccl_comm_name  # noqa: F401
from torch_npu._not_emulated import stand_ins
from torch_npu.distributed.distributed_c10d import (
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
    reinit_process_group,
)

__all__ = [
    "all_gather_into_tensor_uneven",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
    "reinit_process_group",
]
__getattr__ = stand_ins(__name__)
