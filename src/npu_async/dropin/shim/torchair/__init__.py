"""npu_async's stand-in for TorchAir: its backend computes without a graph engine."""

from collections.abc import Callable
from typing import Any

from torch_npu._not_emulated import stand_ins
from torch_npu.dynamo import run_op_by_op

__getattr__ = stand_ins(__name__)


class _Options:
    """Accepts any options of the graph engine. They nest to any depth, and change no result."""

    def __getattr__(self, name: str) -> "_Options":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Options())  # type: ignore[no-any-return]


class CompilerConfig(_Options):
    mode = "max-autotune"


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: object = None
) -> Callable[..., Any]:
    return run_op_by_op


def get_compiler(compiler_config: CompilerConfig | None = None) -> Callable[..., Any]:
    return run_op_by_op


def register_fx_node_ge_converter(aten_op: object) -> Callable[[Any], Any]:
    """Return a decorator that registers nothing, since no graph is lowered here."""
    return lambda converter: converter


def register_replacement(
    search_fn: object, replace_fn: object, example_inputs: object, *_: object, **__: object
) -> None:
    """Register nothing: no pattern is fused, and the ops that it stands for run as they are."""
