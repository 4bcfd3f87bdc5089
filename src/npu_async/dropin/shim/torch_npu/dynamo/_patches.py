"""What torch_npu tells `torch.compile` about the device."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from npu_async import patches
from npu_async.checks.state.hooks import never_compiled
from npu_async.compat import new_config_entry
from npu_async.errors import NotEmulatedError
from torch_npu import _C, npu
from torch_npu.dynamo import run_op_by_op
from torch_npu.npu import streams

_CONSTANT = ("current_device", "get_device_properties", "is_initialized")
# torch_npu traces these into a graph. Here they end it, which `fullgraph=True` forbids.
_OUTSIDE_GRAPHS = """
    current_stream default_stream stream set_stream synchronize empty_cache mem_get_info manual_seed
    manual_seed_all reset_peak_memory_stats
""".split()
_INDUCTOR_OPTIONS: dict[str, tuple[type, object]] = {
    "npu_backend": (str, "default"),
    "enable_shape_handling": (bool, False),
    "shape_handling_configs": (list, []),
    "shape_handling_dict": (dict, None),
}


def patch_compiler() -> None:
    """Apply the patches, each as soon as its module is imported."""
    patches.wrap("torch:_TorchCompileInductorWrapper.__call__", _generating_no_code)
    patches.assign("torch.compiler:npugraph_mark_step_begin", npugraph_mark_step_begin)
    on_import = "wrapt:register_post_import_hook"
    patches.call(on_import, _register_interface, "torch._dynamo.device_interface")
    patches.call(on_import, _add_options, "torch._inductor.config")
    _mark_for_dynamo()


def _mark_for_dynamo() -> None:
    """Keep Dynamo out of the device's calls. Its own decorators would take seconds to import."""
    for name in _CONSTANT:
        vars(getattr(npu, name))["_dynamo_marked_constant"] = True
    for name in _OUTSIDE_GRAPHS:
        reason = str(NotEmulatedError(f"torch.npu.{name} within a compiled graph"))
        marks = vars(never_compiled(getattr(npu, name)))
        marks.update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    for kind in (streams.Stream, streams.Event, npu.StreamContext):
        for method in filter(inspect.isfunction, (getattr(kind, name) for name in vars(kind))):
            never_compiled(method)


def npugraph_mark_step_begin() -> None:
    """Do nothing, since a graph that runs op by op keeps no outputs from its last step."""


def _generating_no_code(generate_code: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's default compiler, so that a graph of NPU tensors runs op by op."""

    def compile_graph(self: object, graph: Any, examples: list[Any], **options: Any) -> Any:
        if not any(getattr(example, "is_npu", False) for example in examples):
            return generate_code(self, graph, examples, **options)
        return run_op_by_op(graph, examples)

    return compile_graph


def _add_options(_config: ModuleType) -> None:
    """Let Inductor take torch_npu's options. They choose how code is generated, which none is."""
    entries = {name: new_config_entry(name, *kind) for name, kind in _INDUCTOR_OPTIONS.items()}
    patches.call("torch._inductor.config:_config.update", entries)


def _register_interface(interfaces: Any) -> None:
    """Describe the device in the form in which Dynamo, and the libraries that ask it, expect."""

    class NpuInterface(interfaces.DeviceInterface):  # type: ignore[misc]
        device, Event, Stream = torch.device, streams.Event, streams.Stream
        get_raw_stream = staticmethod(_C._npu_getCurrentRawStream)
        get_compute_capability = staticmethod(npu.get_device_name)

        class Worker:
            current_device = staticmethod(npu.current_device)
            get_device_properties = staticmethod(npu.get_device_properties)

    for name in """
        current_device set_device device_count is_available stream current_stream set_stream
        synchronize get_device_properties is_bf16_supported
    """.split():
        setattr(NpuInterface, name, staticmethod(getattr(npu, name)))
    register = "torch._dynamo.device_interface:register_interface_for_device"
    for device in ("npu", *(f"npu:{index}" for index in range(32))):
        patches.call(register, device, NpuInterface)
