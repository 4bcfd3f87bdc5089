from audit.checkouts import Checkouts
from audit.parts import variables

FILES = {
    "pytorch/torch_npu/options.cpp": 'get_and_log_env("RANK"); getCvarInt({"NEW_IN_CPP"}, 0);',
    "pytorch/torch_npu/start.py": 'os.environ.get(\n    "NEW_IN_PYTHON")\nprint("NO_VARIABLE")',
    "pytorch/torch_npu/testing/helper.py": 'os.getenv("ONLY_FOR_TESTS")',
    "pytorch/docs/zh/api/environment_variable/memory/NEW_PAGE.md": "",
    "op-plugin/op_plugin/kernel.cpp": 'std::getenv("NEW_IN_A_KERNEL")',
    "hccl/src/config.cc": 'GetEnv("HCCL_ALGO")',
    "hccl/docs/zh/user_guide/hccl_env/HCCL_NEW_PAGE.md": "",
    "hccl/docs/zh/user_guide/hccl_env/README.md": "",
}


def test_a_new_variable_is_found_in_each_source_and_guide(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    comparisons = list(variables.compare(Checkouts(tmp_path)))
    assert [sorted(comparison.uncovered) for comparison in comparisons] == [
        ["NEW_IN_CPP", "NEW_IN_PYTHON"],
        ["NEW_PAGE"],
        ["NEW_IN_A_KERNEL"],
        [],
        ["HCCL_NEW_PAGE"],
    ]
