"""npu_async's stand-in for torch_npu. Only `npu-async run` and `install()` put it on the path."""


def _autoload() -> None:
    """torch's entry point. It comes first, since the import of torch below may call it."""


import torch  # noqa: E402

from torch_npu import _C, distributed, multiprocessing, npu, utils  # noqa: E402, F401
from torch_npu._not_emulated import stand_ins  # noqa: E402
from torch_npu._operators import register_operators  # noqa: E402
from torch_npu._register import register_with_torch  # noqa: E402
from torch_npu.npu._format import Format  # noqa: E402, F401

__version__ = f"{torch.__version__.partition('+')[0]}+npu.async"
__getattr__ = stand_ins(
    __name__,
    "npu_* fast_gelu scatter_update scatter_update_ copy_memory_ one_ erase_stream "
    "matmul_checksum HiFloat8Tensor",
)

globals().update(register_operators())
register_with_torch()
