import pytest
import yaml
from audit.checkouts import Checkouts
from audit.parts import fused

SWIGLU = "npu_swiglu(Tensor self, int dim=-1) -> Tensor"
SILU = "npu_silu(Tensor self) -> Tensor"
GELU = "npu_fast_gelu(Tensor self) -> Tensor"
FUNCTIONS = [
    SWIGLU,
    "npu_silu(Tensor self, float slope=1.0) -> Tensor",
    "npu_silu.twice(Tensor self) -> Tensor",
    "npu_made_up(Tensor self) -> Tensor",
]
DERIVATIVES = {
    SWIGLU: "its_backward(grad, self, dim)",
    SILU: "its_backward(grad, result)",
    "npu_gelu_mul(Tensor input) -> Tensor": "its_backward(grad)",
}


@pytest.fixture(scope="module")
def comparisons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkouts")
    config = folder / "op-plugin/op_plugin/config"
    config.mkdir(parents=True)
    functions = [{"func": schema, "op_api": "all_version"} for schema in FUNCTIONS]
    functions.append({"func": GELU, "op_api": ["v2.1", "v2.4"]})
    derivatives = [
        {"name": schema, "self": formula, "version": "all_version"}
        for schema, formula in DERIVATIVES.items()
    ]
    (config / "op_plugin_functions.yaml").write_text(yaml.safe_dump({"custom": functions}))
    (config / "derivatives.yaml").write_text(yaml.safe_dump({"backward": derivatives}))
    return list(fused.compare(Checkouts(folder)))


def test_a_schema_that_has_changed_come_or_gone_is_listed(comparisons):
    uncovered = comparisons[0].uncovered
    assert uncovered["npu_silu"] == "its schema differs in slope"
    assert uncovered["npu_silu.twice"] == "this overload is missing"
    assert uncovered["npu_fast_gelu"] == "upstream has no such overload"
    assert not uncovered.keys() & {"npu_swiglu", "npu_made_up"}


def test_a_derivative_that_has_changed_come_or_gone_is_listed(comparisons):
    uncovered = comparisons[1].uncovered
    assert uncovered["npu_silu"].startswith("only one side keeps")
    assert uncovered["npu_gelu_mul"] == "upstream has one"
    assert uncovered["npu_fast_gelu"] == "upstream has none"
    assert "npu_swiglu" not in uncovered
