"""The audit of torch's own ops, on a few made-up files in the layout of upstream's."""

import pytest
from audit.checkouts import Checkouts
from audit.parts import torch_ops

FUNCTIONS = """
official:
  - func: lgamma.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
    op_api: [v2.1, newest]
  - func: digamma.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
    op_api: v2.1
  - func: gelu(Tensor self) -> Tensor
    op_api: all_version
    gen_opapi:
      exec: aclnnGelu, self
  - func: mish(Tensor self) -> Tensor
    op_api: all_version
  - func: celu(Tensor self) -> Tensor
    op_api: all_version
"""
KERNELS = """
static void launch(const at::Tensor& x) { EXEC_NPU_CMD(aclnnMish, x); }
at::Tensor mish(const at::Tensor& self) { launch(self); return self; }
at::Tensor celu(const at::Tensor& self) { EXEC_NPU_CMD(aclnnCelu, self); return self; }
"""
CHECKS = """
static const std::initializer_list<DataType> USUAL = {DT_FLOAT, DT_FLOAT16, DT_BF16};
static const std::initializer_list<DataType> WIDER = {DT_FLOAT, DT_FLOAT16, DT_BF16, DT_INT8};
static bool CheckForTheChip(const aclTensor* x) {
  if (GetSocVersion() == SocVersion::ASCEND910B) {
    OP_CHECK_DTYPE_NOT_SUPPORT(x, USUAL, return false);
  } else {
    OP_CHECK_DTYPE_NOT_SUPPORT(x, WIDER, return false);
  }
  return true;
}
aclnnStatus aclnnGeluGetWorkspaceSize(const aclTensor* self) { CheckForTheChip(self); }
aclnnStatus aclnnMishGetWorkspaceSize(const aclTensor* self) {
  OP_CHECK_DTYPE_NOT_SUPPORT(self, WIDER, return false);
}
aclnnStatus aclnnCeluGetWorkspaceSize(const aclTensor* self) {
  OP_CHECK_MAX_DIM(self, 7, return false);
}
"""
FILES = {
    "pytorch/torch_npu/csrc/aten/npu_native_functions.yaml": "supported: [empty.memory_format]",
    "pytorch/torch_npu/csrc/aten/AutoCastOps.cpp": """
        KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
        KERNEL_PRIVATEUSEONE(softmax, int, fp32)
        KERNEL_PRIVATEUSEONE(sin, fp32)
    """,
    "op-plugin/op_plugin/config/op_plugin_functions.yaml": FUNCTIONS,
    "op-plugin/op_plugin/ops/opapi/Kernels.cpp": KERNELS,
    "ops-math/README.md": "",
    "ops-nn/activation/aclnn_activations.cpp": CHECKS,
}


@pytest.fixture(scope="module")
def comparisons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    found = torch_ops.compare(Checkouts(folder))
    return dict(zip(("kernels", "autocast", "checks"), found, strict=True))


def test_a_kernel_that_came_or_went_is_found(comparisons):
    uncovered = comparisons["kernels"].uncovered
    assert uncovered["lgamma.out"] == "it has a kernel, but falls back here"
    assert uncovered["relu"] == "it has no kernel, but does not fall back here"
    assert "gelu" not in uncovered
    assert "digamma.out" not in uncovered, "its kernel is for another version of torch"


def test_another_precision_under_autocast_is_found(comparisons):
    assert sorted(comparisons["autocast"].uncovered) == ["sin", "softmax.int"]


def test_a_row_is_held_against_what_cann_checks_on_an_a2(comparisons):
    assert comparisons["checks"].compared == 3
    assert comparisons["checks"].uncovered == {
        "mish": "the lists differ in int8",
        "celu": "it takes at most 7 dimensions",
    }
