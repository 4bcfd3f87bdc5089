"""A script with no --nproc shares the command's import of torch only if it cannot tell."""

import pytest
from jobs import start

from npu_async.dropin.launcher.first_imports import imports_torch_first


@pytest.mark.parametrize(
    ("source", "may_share"),
    [
        ("import torch", True),
        ('"""Text."""\nimport os, sys\nimport numpy as np\nfrom torch import nn\nx = 1', True),
        ("\ufeffimport torch.distributed as dist\r\n", True),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport torch", False),
        ("import settings\nimport torch", False),
        ("from . import torch", False),
        ("import torchvision", False),
        ("import os", False),
        ("import torch(", False),
    ],
)
def test_which_scripts_may_share_it(tmp_path, source, may_share):
    (script := tmp_path / "script.py").write_text(source, encoding="utf-8")
    assert imports_torch_first(script) is may_share


@pytest.mark.parametrize("name", ["numpy.py", "anyio/__init__.py"])
def test_a_module_beside_the_script_is_not_hidden_by_a_loaded_one(tmp_path, name):
    (script := tmp_path / "script.py").write_text("import torch")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert not imports_torch_first(script)


def test_a_choice_about_torchs_autoload_needs_a_new_python(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("import torch")
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert not imports_torch_first(script)


@pytest.mark.slow
def test_a_script_that_shares_it_ends_as_in_a_python_of_its_own(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys\n"
        "import torch\n"
        "torch.kept_open = open(sys.argv[1], 'w')\n"
        "shares = '_npu_async_command' in sys.modules\n"
        "print(shares, torch.ones(2, device='npu').sum().item(), file=torch.kept_open)\n"
        "sys.exit(7)\n"
    )
    with start(script, tmp_path / "written") as process:
        _, err = process.communicate()
    assert process.returncode == 7, err
    assert (tmp_path / "written").read_text() == "True 2.0\n"
