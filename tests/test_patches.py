"""The table of patches is true: its targets exist, and nothing else is changed."""

import contextlib
import ctypes
import importlib.util
import json
import re
import threading
import warnings

import patch_reference
import pytest
import snapshots
import torch
from jobs import PROGRAMS, faults
from support import ROOT, launch_step, python, tracked_model

import npu_async as npu
from npu_async import patches
from npu_async.patches.applying import exists, owner_of
from npu_async.patches.row import How, When
from npu_async.patches.table import TABLE

ROWS = [row for rows in TABLE.values() for row in rows]
NATIVE_LIBRARIES = {"libc": "libc.so.6", "libstdc++": "libstdc++.so.6"}
OTHER_LIBRARIES = ("accelerate", "peft", "safetensors", "transformers", "triton", "trl")
HARMLESS_DELAY = "delay:rank=0,op=1,seconds=0.01"


@pytest.fixture(autouse=True)
def quiet_imports():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        yield


def is_found(target, how):
    module, _, name = target.partition(":")
    if module in NATIVE_LIBRARIES:
        return hasattr(ctypes.CDLL(NATIVE_LIBRARIES[module]), name)
    return owner_of(target) is not None if how is How.ADD else exists(target)


def library_of(target):
    return re.split("[.:]", target)[0]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.targets.split()[0])
def test_each_target_is_found_in_the_installed_versions(row):
    own = [target for target in row.targets.split() if library_of(target) not in OTHER_LIBRARIES]
    missing = [target for target in own if not is_found(target, row.how)]
    assert missing == [] or row.only_in


@pytest.mark.slow
@pytest.mark.parametrize("library", OTHER_LIBRARIES)
def test_the_targets_in_another_library_are_found_if_it_is_installed(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    for row in ROWS:
        found = [exists(target) for target in row.targets.split() if library_of(target) == library]
        assert all(found) or (row.only_in and any(found))


def test_the_table_lists_just_the_symbols_that_the_clock_rebinds():
    source = (ROOT / "src/npu_async/dropin/clock/shift.c").read_text()
    rebound = set(re.findall(r'\{"(\w+)", \w+\}', source))
    targets = (target for row in ROWS if row.how is How.REBIND for target in row.targets.split())
    assert {target.partition(":")[2] for target in targets} == rebound


def test_a_target_that_the_table_does_not_list_is_refused():
    with pytest.raises(LookupError, match="does not list torch:add as replaced"):
        patches.assign("torch:add", None)
    with pytest.raises(LookupError, match=r"does not list threading:Thread\.start as called"):
        patches.call("threading:Thread.start")


def test_a_target_that_has_gone_is_refused(monkeypatch):
    monkeypatch.delattr(threading, "excepthook")
    with pytest.raises(RuntimeError, match="threading:excepthook, which the installed version"):
        patches.assign("threading:excepthook", print)
    assert not hasattr(threading, "excepthook")


def test_undoing_a_patch_of_an_inherited_method_leaves_the_class_as_it_was():
    with patches.wrap("torch:Tensor.tolist", lambda plain: lambda self: ("seen", plain(self))):
        assert torch.ones(1).tolist() == ("seen", [1.0])
    assert "tolist" not in vars(torch.Tensor)


def test_a_lazy_patch_waits_for_its_module_and_can_be_undone_before_that():
    program = """
import sys
from npu_async import patches
target = "multiprocessing.process:BaseProcess.run"
patches.wrap(target, lambda plain: "undone", lazily=True).close()
patches.wrap(target, lambda plain: plain.__name__ + " is patched", lazily=True)
print("multiprocessing.process" in sys.modules)
import multiprocessing.process
print(multiprocessing.process.BaseProcess.run)
"""
    assert python("-c", program).stdout == "False\nrun is patched\n"


def test_a_python_of_a_job_starts_without_the_rest_of_the_package():
    shim = ROOT / "src/npu_async/dropin/shim"
    heavy = {"npu_async", "torch", "wrapt", "asyncio"}
    program = f"import sys; print('npu_async.patches' in sys.modules, {heavy} & set(sys.modules))"
    done = python("-c", program, PYTHONPATH=str(shim))
    assert (done.stdout, done.stderr) == ("True set()\n", "")


def test_the_reference_shows_the_table(request):
    page = ROOT / "docs/patches.md"
    if request.config.getoption("--update-golden"):
        page.write_text(patch_reference.rewritten(page.read_text()))
    assert page.read_text() == patch_reference.rewritten(page.read_text())


@pytest.fixture(scope="module")
def changes_of(tmp_path_factory):
    """Runs patched.py with these options, once, and returns what it has written down."""
    reports = {}

    def run(*options, extras=()):
        if options not in reports:
            path = tmp_path_factory.mktemp("patched") / "report.json"
            command = "import snapshots; snapshots.run_command()"
            words = "run", "--nproc=1", *options, PROGRAMS / "patched.py", path, *extras
            done = python("-c", command, *words, PYTHONPATH=str(PROGRAMS), OMP_NUM_THREADS="1")
            assert done.returncode == 0, done.stderr
            reports[options] = json.loads(path.read_text())
        return reports[options]

    return run


@pytest.mark.slow
def test_a_job_changes_what_the_table_lists_and_nothing_else(changes_of):
    plain = changes_of()
    with_everything = changes_of("--check-races", extras=["TRANSFER", "RACE_CHECK"])
    assert plain["unlisted"] == []
    assert with_everything["unlisted"] == []
    assert set(with_everything["unapplied"]) <= {
        "multiprocessing.process:BaseProcess.run",  # only on the object of a new process
        "torch.cuda:device.__init__",  # torch_npu's class by then, which no snapshot has
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward",  # in 2.7
    }


@pytest.mark.slow
def test_a_script_is_patched_alike_with_and_without_faults(changes_of):
    with_faults = changes_of(*faults(HARMLESS_DELAY))
    assert with_faults["patched"] == changes_of()["patched"]
    assert "torch.nn.modules.module:Module._call_impl" in with_faults["patched"]


@contextlib.contextmanager
def comparing_snapshots():
    snapshots.before.update(snapshots.snapshot())
    try:
        yield
    finally:
        snapshots.before.clear()


async def patches_of_a_cluster(**options):
    with comparing_snapshots():
        async with npu.Cluster(1, **options) as cluster:
            rank = cluster.ranks[0]
            await launch_step(rank, *tracked_model(rank))
            while_open = snapshots.changes()
        return while_open, snapshots.changes()


@pytest.mark.slow
async def test_a_cluster_patches_alike_with_and_without_faults_and_undoes_it():
    await patches_of_a_cluster()  # torch changes itself at the first step of a process
    plain, left_behind = await patches_of_a_cluster()
    with_faults, _ = await patches_of_a_cluster(faults=[HARMLESS_DELAY])
    assert (id(torch.nn.Module), "_call_impl") in plain
    assert with_faults.keys() == plain.keys()
    assert snapshots.unlisted(plain, [When.TORCH_NPU_IMPORT]) == []
    assert [found.label for found in left_behind.values()] == []


@pytest.mark.slow
def test_torch_compile_captures_the_same_graphs_with_and_without_faults(job):
    plain = job(PROGRAMS / "compiled.py").out
    assert job(*faults(HARMLESS_DELAY), PROGRAMS / "compiled.py").out == plain
    assert plain.count("graph:") == 12
    assert "warning:" not in plain
