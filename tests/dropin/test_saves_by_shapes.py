"""By shapes a job saves and resumes at full size, at next to no cost in disk or memory."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from file_changes import contents
from jobs import PROGRAMS

pytestmark = pytest.mark.slow
FORMATS = "zip mapped buffer old pickle safetensors tied dcp async queue numpy real".split()
RESTARTING = """
import os, sys, torch, torch.distributed as dist
os.chdir(sys.argv[1])
dist.init_process_group("hccl")
rank = dist.get_rank()
torch.npu.set_device(rank)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    weight = torch.empty(1 << 32, device="npu")
    torch.save({"weight": weight, "step": torch.tensor(7 + rank)}, f"{rank}.pt")
    dist.barrier()
    os._exit(1)
state = torch.load(f"{1 - rank}.pt", "cpu")
print(rank, int(state["step"]), len(state["weight"]))
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_format_saves_and_loads_with_no_bytes_of_large_tensors(job, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    (folder := tmp_path / "own").mkdir()
    state = {"weight": torch.ones(2048, 1024), "tokens": torch.ones(1 << 17, dtype=torch.long)}
    torch.save(state, folder / "real.pt")
    torch.save(state, folder / "real-old.pt", _use_new_zipfile_serialization=False)
    safetensors.save_file(state, folder / "real.safetensors")
    dcp.save(state, checkpoint_id=folder / "real", no_dist=True)
    before = contents(folder, with_times=True)
    program = PROGRAMS / "saves_by_shapes.py"
    done = job("--shapes-only", program, folder, NPU_ASYNC_SCRATCH_GIB="0.05")
    *lines, peak = done.out.splitlines()
    assert [line for line in lines if not line.startswith("Warning")] == FORMATS
    assert int(peak.removeprefix("peak")) < 1 << 30
    assert contents(folder, with_times=True) == before


def test_a_restarted_rank_loads_what_another_has_saved(job, tmp_path):
    (folder := tmp_path / "own").mkdir()
    (folder / "0.pt").write_text("the user's own")
    (script := tmp_path / "restarting.py").write_text(RESTARTING)
    done = job("--shapes-only", "--nproc", 2, "--max-restarts", 1, script, folder)
    assert sorted(done.out.splitlines()) == [f"0 8 {1 << 32}", f"1 7 {1 << 32}"]
    assert [path.read_text() for path in folder.iterdir()] == ["the user's own"]
