"""The audit finds a patch, a module or a name that a later torch_npu adds."""

import json

import pytest
from audit.checkouts import Checkouts
from audit.parts import modules, patches

FILES = {
    "_init/patches/api_patches.py": """
import torch
ALIASES = [("distributed.gather", "ours"), ("distributed.new_call", "ours")]

@PatchManager.register_patch("api")
def apply_torch_api_patches():
    _apply_module_patch()
    _apply_new_patch()
""",
    "utils/storage.py": """
import os
import torch.optim.optimizer as opt
import torch_npu
from torch.storage import UntypedStorage

def new_function():
    UntypedStorage.cpu = opt.new_helper = torch_npu.own = os.getenv = None
    setattr(UntypedStorage, "new_method", None)
    opt.new_registry["npu"] = None
""",
    "contrib/transfer_to_npu.py": """
import torch
torch_cuda_fn_white_list = ["set_device", "new_query"]
_device_wrapper(torch.cuda, torch_cuda_fn_white_list)
torch.cuda.CUDAGraph = None
""",
    "contrib/apis_config.json": json.dumps(
        {"peft": {"apis": {"peft.utils.other.infer_device": "function", "peft.new": "function"}}}
    ),
    "new_module.py": "",
}


@pytest.fixture
def checkouts(tmp_path):
    for name, text in FILES.items():
        path = tmp_path / "pytorch/torch_npu" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Checkouts(tmp_path)


def test_each_form_of_a_new_patch_is_listed(checkouts):
    steps, assigned, redirected, exempt = patches.compare(checkouts)
    assert list(steps.uncovered) == ["_apply_new_patch"]
    assert sorted(assigned.uncovered) == [
        "torch.distributed.new_call",
        "torch.optim.optimizer.new_helper",
        "torch.optim.optimizer.new_registry",
        "torch.storage.UntypedStorage.new_method",
    ]
    assert list(redirected.uncovered) == ["torch.cuda.new_query"]
    assert list(exempt.uncovered) == ["peft.new"]


def test_a_new_module_and_a_new_name_are_listed(checkouts):
    new_modules, new_names = modules.compare(checkouts)
    assert list(new_modules.uncovered) == ["torch_npu.new_module"]
    assert sorted(new_names.uncovered) == [
        "torch_npu._init.patches.api_patches.ALIASES",
        "torch_npu.utils.storage.new_function",
    ]
