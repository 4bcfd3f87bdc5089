"""npu_async's stand-in for torch_npu. Only `npu-async run` and `install()` put it on the path."""


def _autoload() -> None:
    """Do nothing, as torch's entry point: importing this package is all that it has to cause.

    It is defined first, since the import of torch below may call it.
    """


import torch  # noqa: E402, F401

from torch_npu import _C, distributed, multiprocessing, npu, optim, profiler, utils, version  # noqa: E402, F401
from torch_npu._not_emulated import stand_ins  # noqa: E402
from torch_npu._operators import register_operators  # noqa: E402
from torch_npu._register import QUANTIZED, register_with_torch  # noqa: E402
from torch_npu.npu._format import Format  # noqa: E402, F401
from torch_npu.npu.amp.sharded_grad_scaler import _ShardedGradScaler  # noqa: E402, F401

__version__ = version.__version__
unsupported_dtype = QUANTIZED
__getattr__ = stand_ins(__name__)

globals().update(register_operators())
register_with_torch()
del QUANTIZED, register_operators, register_with_torch, stand_ins
