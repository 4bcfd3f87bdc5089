"""npu_async's stand-in for torch_npu's compiler of graphs, which runs them op by op."""

from torchair import CompilerConfig, get_npu_backend, register_replacement  # noqa: F401

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
