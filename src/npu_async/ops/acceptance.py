"""Which dtypes and shapes each of torch's operators accepts on the device, from acceptance.toml."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_async.compat import tomllib
from npu_async.errors import ErrCode, Failure
from npu_async.ops.device_rules import Warn

MAX_DIMENSIONS = 8
_FRACTAL_NZ = 29
_CANN_DTYPES = {
    torch.float32: "FLOAT",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float64: "DOUBLE",
    **{
        getattr(torch, name): name.upper()
        for name in "int8 uint8 int16 int32 int64 bool complex64 complex128".split()
    },
}
_BAD_INDEX = re.compile(
    r"index out of range in self|index -?\d+ is out of (bounds|range)|out of DATA bounds"
)


class Rule(NamedTuple):
    refused: frozenset[torch.dtype] = frozenset()  # of its first tensor on the device
    limits_dimensions: bool = False
    falls_back: bool = False
    indexes: bool = False
    multiplies: bool = False
    takes_int32_indices: bool = False


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("acceptance.toml").read_text())


@functools.cache
def _rules(family: str) -> dict[str, Rule]:
    table, lacking = _table(), _table()["lacking"].get(family, "").split()
    refused = {
        name: frozenset(_CANN_DTYPES)
        - {getattr(torch, dtype) for dtype in accepted.split() if dtype not in lacking}
        for accepted, names in table["dtypes"].items()
        for name in names.split()
    }
    keys = (
        "limit_dimensions",
        "fall_back",
        "index_on_device",
        "multiply_matrices",
        "take_int32_indices",
    )
    lists = [set(table[key].split()) for key in keys]
    return {
        name: Rule(refused.get(name, frozenset()), *(name in each for each in lists))
        for name in set(refused).union(*lists)
    }


def _base_name(op: str) -> str:
    return op.rpartition(":")[2].partition(".")[0].rstrip("_")


def rule_for(op: str, family: str) -> Rule:
    return _rules(family).get(_base_name(op), Rule())


def is_bad_index(op: str, error: str) -> bool:
    """Whether an error of the CPU's kernel is one that the device finds only as it runs."""
    return rule_for(op, "").indexes and _BAD_INDEX.search(error) is not None


class Checker(NamedTuple):
    """Raises what CANN does. With `warn`, it says that instead."""

    family: str
    warn: Warn | None

    def dtype(self, op: str, dtype: torch.dtype) -> None:
        if dtype in (refused := rule_for(op, self.family).refused):
            listed = "".join(
                f"DT_{name}," for key, name in _CANN_DTYPES.items() if key not in refused
            )
            text = f"Tensor self not implemented for DT_{_CANN_DTYPES[dtype]}, "
            self._refuse(op, f"{text}should be in dtype support list [{listed}]", "dtypes")

    def dimensions(self, op: str, count: int) -> None:
        if count > MAX_DIMENSIONS:
            text = f"The self tensor cannot be larger than {MAX_DIMENSIONS} dimensions"
            self._refuse(op, text, "dimensions")

    def second_factor(self, op: str, format: int, sizes: Sequence[int]) -> None:
        if format == _FRACTAL_NZ and 1 in sizes[-2:]:
            text = "Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ"
            self._refuse(op, text, "formats")

    def _refuse(self, op: str, why: str, rule: str) -> None:
        name = _base_name(op)
        own = {**_table()["aclnn"], "copy": "InplaceCopy"}.get(name)
        call = f"aclnn{own or name.title().replace('_', '')}"
        if self.warn is not None:
            self.warn(f"hardware would refuse {name}, in {call}: {why}")
            return
        raise Failure(
            f"{name}: NPU function error: call {call} failed, error code is 161002",
            ErrCode.ACL,
            tail=f"\nEZ1001: {why}.\nThis is npu_async's rule on the {rule} of {name}. If hardware "
            "accepts the call, set NPU_ASYNC_OPERATOR_REFUSALS=warn.",
        )
