"""Every operator that is emulated. A new family's module is added to `FAMILIES`."""

import importlib

from npu_async.ops.declare import DECLARED, Operator

FAMILIES = {
    "attention_operators": "Attention",
    "dropout": "Dropout",
    "norms": "Norms",
    "rotary": "Rotary embedding",
    "activations": "Activations",
    "matmul": "Matmul",
    "collective_matmul": "Matmul with a collective",
    "moe_routing": "MoE gating and routing",
    "moe_permute": "MoE permutation",
    "losses": "Softmax and loss",
    "optimizers": "Optimizer steps",
    "casts": "Casts",
}


def operators_by_family() -> dict[str, list[Operator]]:
    modules = {
        title: importlib.import_module(f"{__package__}.{n}") for n, title in FAMILIES.items()
    }
    return {
        title: [each for each in DECLARED if each.function.__module__ == module.__name__]
        for title, module in modules.items()
    }


def operators() -> list[Operator]:
    return [each for family in operators_by_family().values() for each in family]


def as_markdown() -> str:
    """The table in docs/operators.md."""
    lines = ["| Family | With a backward | Without |", "|---|---|---|"]
    for title, family in operators_by_family().items():
        cells = [
            ", ".join(
                dict.fromkeys(f"`{each.name}`" for each in family if each.has_backward is has)
            )
            for has in (True, False)
        ]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join([*lines, ""])
