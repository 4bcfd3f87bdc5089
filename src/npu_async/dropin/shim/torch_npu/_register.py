"""What importing torch_npu does to torch."""

import contextlib
import functools
import importlib
import os
import sys
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from npu_async.device.formats import Format
from npu_async.dropin import notes
from npu_async.dropin.machine import CANN_VERSION
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.native.operators import register_operators
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu import distributed, npu
from torch_npu._C._distributed_c10d import create_backend
from torch_npu._extensions import serve_extensions
from torch_npu._launchers import watch_launchers
from torch_npu._not_emulated import MissingPackages
from torch_npu._torch_patches import patch_torch
from torch_npu.distributed import distributed_c10d
from torch_npu.distributed.rpc import backend_registry
from torch_npu.dynamo import run_op_by_op
from torch_npu.multiprocessing import reductions
from torch_npu.utils import serialization, storage
from torch_npu.utils._error_code import ErrCode, _except_handler, pta_error

QUANTIZED = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def register_with_torch() -> None:
    other = torch._C._get_accelerator().type
    if other != "cpu" and torch.accelerator.is_available():
        raise RuntimeError(
            f"Two accelerators cannot be used at the same time in PyTorch: npu and {other}."
        )
    sys.meta_path.append(MissingPackages())
    _register_device()
    _register_distributed()
    storage._add_storage_methods()
    serialization._add_serialization_methods()
    reductions._add_reductions_methods()
    _synchronize_before_loader_workers()
    _format_tensors_on_the_host()
    _print_other_formats_from_the_host()
    _compile_to_eager_ops()
    patch_torch()
    watch_launchers()
    serve_extensions()
    for name in ("_scatter", "_gather", "_broadcast_coalesced"):  # CUDA builds have them
        vars(torch._C).setdefault(name, _no_data_parallel)
    state.install()
    _except_handler.patch_excepthook()
    state.ending.at_exit(_except_handler.handle_exception)
    vars(torch.version)["cann"] = CANN_VERSION
    transfer = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
    if transfer not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU should be 0 or 1{pta_error(ErrCode.VALUE)}")
    if transfer == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")


def _register_device() -> None:
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    for name, module in tuple(sys.modules.items()):
        if name.startswith("torch_npu.npu."):  # or `import torch.npu.amp` would make a copy
            sys.modules[name.replace("torch_npu", "torch", 1)] = module
    native.install(state, notes, rules)
    register_operators()
    torch.utils.generate_methods_for_privateuse1_backend(
        for_storage=True, unsupported_dtype=QUANTIZED
    )
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")


def _register_distributed() -> None:
    dist.Backend.register_backend("hccl", create_backend, extended_api=True, devices=["npu"])
    for module in (dist, dist.distributed_c10d):
        vars(module)["gather"] = distributed_c10d.gather
    vars(dist)["is_hccl_available"] = distributed.is_hccl_available
    vars(dist)["reinit_process_group"] = distributed.reinit_process_group
    backend_registry._rpc_backend_registry()


def _synchronize_before_loader_workers() -> None:
    loader: Any = _MultiProcessingDataLoaderIter
    start = loader.__init__

    @functools.wraps(start)
    def synchronize_and_start(*args: Any) -> None:
        if state.started is not None:
            with contextlib.suppress(RuntimeError):
                npu.synchronize()
        start(*args)

    loader.__init__ = synchronize_and_start


def _format_tensors_on_the_host() -> None:
    """torch's formatter casts to float64, which would warn."""
    formatter: Any = torch._tensor_str._Formatter
    choose_format = formatter.__init__

    def on_the_host(self: object, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.device.type == "npu"
        choose_format(self, tensor.cpu() if is_plain else tensor)

    formatter.__init__ = on_the_host


def _print_other_formats_from_the_host() -> None:
    tensors: Any = torch.Tensor
    plain = tensors.__repr__

    def show(self: torch.Tensor, **options: Any) -> Any:
        is_on_npu = type(self) is torch.Tensor and native.block_of(self)
        copies = is_on_npu and storages.held(self).descriptor.format is not Format.ND
        return plain(self.cpu() if copies else self, **options)

    tensors.__repr__ = show


def _no_data_parallel(*_: object) -> NoReturn:
    raise NotEmulatedError("nn.DataParallel")


def _compile_to_eager_ops() -> None:
    inductor: Any = torch._TorchCompileInductorWrapper
    generate_code = inductor.__call__

    def compile_graph(self: object, graph: Any, examples: list[Any], **options: Any) -> Any:
        if not any(getattr(each, "is_npu", False) for each in examples):
            return generate_code(self, graph, examples, **options)
        return run_op_by_op(graph, examples)

    inductor.__call__ = compile_graph
