"""Every fused operator that is emulated. A new family's module is added to `FAMILIES`."""

import functools
import importlib
from typing import Any, NoReturn

import torch

from npu_async.ops.declare import DECLARED, Operator

FAMILIES = {
    "attention_operators": "Attention",
    "inference_operators": "Attention for inference",
    "kv_cache": "Cache of keys and values",
    "dropout": "Dropout",
    "norms": "Norms",
    "rotary": "Rotary embedding",
    "activations": "Activations",
    "matmul": "Matmul",
    "grouped_matmul": "Grouped matmul",
    "collective_matmul": "Matmul with a collective",
    "collective_experts": "Grouped matmul with a collective",
    "moe_gating": "MoE gating",
    "moe_routing": "MoE routing",
    "moe_permute": "MoE permutation",
    "losses": "Softmax and loss",
    "optimizers": "Optimizer steps",
    "casts": "Casts",
    "quantization": "Quantization",
    "sampling": "Sampling",
}


_library = torch.library.Library("npu_async_fused", "FRAGMENT")


def operators_by_family() -> dict[str, list[Operator]]:
    families = {}
    for name, title in FAMILIES.items():
        module = importlib.import_module(f"{__package__}.{name}")
        families[title] = [row for row in DECLARED if row.function.__module__ == module.__name__]
    return families


def operators() -> list[Operator]:
    return [row for family in operators_by_family().values() for row in family]


def operators_of_extension(library: str) -> list[Operator]:
    """Return the operators that a compiled extension adds to `torch.ops` under this name."""
    importlib.import_module(f"{__package__}.extension_operators")
    return [row for row in DECLARED if row.library == library]


@functools.cache
def launchable(name: str) -> Any:
    """Return an operator for the async API. torch picks its overload, as it does in a script."""
    for row in operators():
        if row.name == name:
            _library.define(row.schema)
            function = (
                functools.partial(_refuse_collective, name) if row.communicates else row.function
            )
            _library.impl(row.overload, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.npu_async_fused, name)


def _refuse_collective(name: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        f"{name} includes a collective, which a launched function cannot call; "
        "launch the matmul, and call the group for the collective"
    )


def as_markdown() -> str:
    """Return the table in docs/operators.md."""
    lines = ["| Family | With a backward | Without |", "|---|---|---|"]
    for title, family in operators_by_family().items():
        differentiable = {row.name for row in family if row.has_backward}
        with_backward = _names_of([row for row in family if row.name in differentiable])
        without = _names_of([row for row in family if row.name not in differentiable])
        lines.append(f"| {title} | {with_backward} | {without} |")
    return "\n".join([*lines, ""])


def _names_of(rows: list[Operator]) -> str:
    return ", ".join(dict.fromkeys(f"`{row.name}`" for row in rows))
