"""The backends of `torch.compile` on an NPU. Each runs the captured graph op by op."""

from collections.abc import Callable
from typing import Any

from npu_async.dropin.native.rules import warn_once
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def run_op_by_op(graph: Any, examples: list[Any], **options: Any) -> Callable[..., Any]:
    """Return the graph's own forward, with a warning that no code is generated."""
    warn_once("npu_async generates no code for torch.compile; its graphs run op by op.")
    forward: Callable[..., Any] = graph.forward
    return forward
