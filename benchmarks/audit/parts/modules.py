"""Compares the modules and names that the emulator lets a program import with torch_npu's."""

from pathlib import Path

import npu_async
from audit.checkouts import Comparison
from audit.module_tree import UpstreamTree

KEPT_TREE = Path(npu_async.__file__).parent / "dropin/shim/torch_npu/upstream_tree.txt"


def compare(checkouts):
    upstream = UpstreamTree(checkouts.of("Ascend/pytorch") / "torch_npu").names_by_module()
    kept = {module: names for module, *names in map(str.split, KEPT_TREE.read_text().splitlines())}
    why = f"not in {KEPT_TREE.name}, which benchmarks/audit/module_tree.py prints"
    yield Comparison(
        "torch_npu's modules", len(upstream), dict.fromkeys(upstream.keys() - kept.keys(), why)
    )
    names = [
        (module, name) for module in upstream.keys() & kept.keys() for name in upstream[module]
    ]
    missing = {f"{module}.{name}": why for module, name in names if name not in kept[module]}
    yield Comparison("the names in them", len(names), missing)
