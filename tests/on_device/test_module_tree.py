"""Whatever torch_npu has can be imported and patched, and nothing else can."""

import importlib
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_npu

TREE = Path(torch_npu.__file__).with_name("upstream_tree.txt").read_text().splitlines()
# Importing this one changes torch for the whole process, as it does on hardware.
CHANGES_TORCH = "torch_npu.contrib.transfer_to_npu"


def test_every_name_of_every_module_can_be_imported():
    missing = []
    for module, *names in map(str.split, TREE):
        if module != CHANGES_TORCH:
            imported = importlib.import_module(module)
            missing += [f"{module}.{name}" for name in names if not hasattr(imported, name)]
    assert missing == []


@pytest.mark.parametrize(
    "target",
    [
        "torch_npu._npu_paged_attention_mla",
        "torch_npu.atb.npu_ring_mla",
        "torch_npu.op_plugin.atb._atb_ops.create_lazy_atb_function",
    ],
)
def test_a_name_that_is_not_emulated_can_be_patched(target):
    module, _, name = target.rpartition(".")
    with mock.patch(target, return_value=7):
        assert getattr(importlib.import_module(module), name)() == 7
    with pytest.raises(NotImplementedError, match=f"{name} is not emulated"):
        getattr(importlib.import_module(module), name)()


def test_atbs_operators_are_in_a_library_of_their_own():
    assert not hasattr(torch.ops.npu, "_npu_paged_attention_mla")
    with pytest.raises(NotImplementedError, match=r"atb\._npu_paged_attention_mla is not emulated"):
        torch.ops.atb._npu_paged_attention_mla()


def test_what_torch_npu_lacks_is_not_there():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_npu.op_plugin.made_up")
    assert not hasattr(importlib.import_module("torch_npu.op_plugin.meta"), "made_up")
