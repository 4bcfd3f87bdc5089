"""What importing torch_npu does to torch."""

import importlib
import os
import sys

import torch

from npu_async import patches
from npu_async.dropin import environment, notes
from npu_async.dropin.machine import CANN_VERSION
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.native.operators import register_operators
from npu_async.dropin.peers.start import play_absent_ranks
from npu_async.dropin.process.state import state
from npu_async.dropin.shapes.start import run_by_shapes
from npu_async.dropin.triton_kernels.start import serve_triton
from npu_async.ops.sharding import DTENSOR_MODULE
from torch_npu import npu
from torch_npu._compiled_modules import CompiledModules
from torch_npu._extensions import serve_extensions
from torch_npu._launchers import watch_launchers
from torch_npu._not_emulated import MissingPackages
from torch_npu._torch_patches import patch_torch
from torch_npu.distributed._patches import patch_distributed
from torch_npu.distributed.rpc import backend_registry
from torch_npu.multiprocessing import reductions
from torch_npu.utils import serialization, storage
from torch_npu.utils._error_code import ErrCode, _except_handler, pta_error

QUANTIZED = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def register_with_torch() -> None:
    """Add the device and its backends to torch, and apply every patch that is due now."""
    other = torch._C._get_accelerator().type
    if other != "cpu" and torch.accelerator.is_available():
        raise RuntimeError(
            f"Two accelerators cannot be used at the same time in PyTorch: npu and {other}."
        )
    patches.call("sys:meta_path.append", MissingPackages())
    patches.call("sys:meta_path.insert", 0, CompiledModules())
    _register_device()
    _register_distributed()
    play_absent_ranks()
    storage._add_storage_methods()
    serialization._add_serialization_methods()
    reductions._add_reductions_methods()
    patch_torch()
    watch_launchers()
    serve_extensions()
    serve_triton()
    state.install()
    _except_handler.patch_excepthook()
    state.ending.at_exit(_except_handler.handle_exception)
    patches.assign("torch.version:cann", CANN_VERSION)
    transfer = os.environ.get("TORCH_TRANSFER_TO_NPU", "0")
    if transfer not in ("0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU should be 0 or 1{pta_error(ErrCode.VALUE)}")
    if transfer == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")


def _register_device() -> None:
    """Make `npu` a device, with its module, its native backend and its kernels."""
    patches.call("torch.utils:rename_privateuse1_backend", "npu")
    patches.call("torch:_register_device_module", "npu", npu)
    for name, module in tuple(sys.modules.items()):
        if name.startswith("torch_npu.npu."):  # or `import torch.npu.amp` would make a copy
            patches.call("sys:modules.update", {name.replace("torch_npu", "torch", 1): module})
    native.install(state, notes, rules)
    register_operators()
    if environment.is_shapes_only():
        run_by_shapes()
    patches.call(
        "torch.utils:generate_methods_for_privateuse1_backend",
        for_storage=True,
        unsupported_dtype=QUANTIZED,
    )
    patches.call("torch.utils.checkpoint:DefaultDeviceType.set_device_type", "npu")


def _register_distributed() -> None:
    """Add the backends for collectives and RPC, and torch_npu's own distributed calls."""
    patch_distributed()
    backend_registry._rpc_backend_registry()
    patches.call("wrapt:register_post_import_hook", _add_sharding_rules, DTENSOR_MODULE)


def _add_sharding_rules(_dtensor: object) -> None:
    importlib.import_module("torch_npu._sharding")
