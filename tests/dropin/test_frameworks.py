"""Small programs for what real training stacks need. tests/clients runs the stacks themselves."""

import re

import pytest
import torch
from jobs import QUICK_SKIP, case, faults

import npu_async as npu


@pytest.mark.slow
def test_matmuls_fused_with_a_collective(job):
    log = job("--nproc", 2, *case("fused_collectives", "values")).log
    assert "npu_gmm_alltoallv" in [event.name for event in log.find("call.first_use", rank=1)]


@pytest.mark.slow
def test_a_fused_collective_faults_and_hangs_like_any_other(job):
    link = faults("link:rank=1,collective=1")
    program = case("fused_collectives", "faulted")
    log = job("--nproc", 2, *QUICK_SKIP, *link, *program, HCCL_ASYNC_ERROR_HANDLING="0").log
    assert npu.explain(log).verdict == "link-fault"


@pytest.mark.slow
def test_a_fault_finds_a_flat_gradient_buffer_and_names_the_part_that_it_hit(job):
    done = job(
        *faults("bitflip:rank=0,step=1,target=grad"), *case("like_frameworks", "flat_gradients")
    )
    [hit] = done.log.find("fault.injected")
    assert hit.label == "grad"
    assert hit.tensor == f"{done.out.strip()}.main_grad"
    assert f" s, in {hit.tensor}\n" in done.err


@pytest.mark.slow
def test_a_fault_finds_the_gradients_of_an_optimizers_wrapper(job):
    done = job(
        *faults("bitflip:rank=0,step=1,target=grad"), *case("like_frameworks", "wrapped_optimizer")
    )
    assert done.log.find("fault.injected")[0].tensor.endswith(".grad_shards[0]")


@pytest.mark.slow
def test_races_are_found_on_a_part_of_a_combined_tensor(job):
    done = job("--check-races", *case("like_frameworks", "racing_on_a_combined_gradient"), status=4)
    assert "mul_" in done.err


@pytest.mark.slow
def test_npu_smi_shows_memory_and_health_and_mstx_is_logged(job):
    uce = faults("uce:rank=0,op=1,target=temp")
    done = job("--devices", 2, *uce, *case("like_frameworks", "monitored"))
    devices = re.findall(r"910B3 +\| (\w+).*\n.* (\d+) */ 62432", done.out)
    (idle_health, idle_mib), (faulty_health, faulty_mib) = devices
    assert idle_health == "OK"
    assert int(idle_mib) <= 100
    assert faulty_health == "Alarm"
    assert int(faulty_mib) > 100
    assert re.search(r"Software Version +: 25", done.out)
    marks = [(event.action, event.message, event.domain) for event in done.log.find("call.mstx")]
    assert marks == [
        ("mark", "early", "default"),
        ("start", "step", "train"),
        ("end", "step", "train"),
    ]


@pytest.mark.slow
def test_transfer_to_npu_rewrites_devices_wherever_upstream_does(job):
    done = job(*case("like_frameworks", "written_for_cuda"))
    assert done.log.find("call.new_group")
    assert "transfer_to_npu changes 'weights_cuda_of_a_very_long_run" in done.err
    assert "fill_uninitialized_memory is not emulated" in done.err


async def train(rank):
    """Train for three steps. Return the step and the text of the first error, if there is one."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    rank.track(model, optimizer)
    for step in range(3):
        try:
            rank.stream.launch(lambda: model[0].weight.sum().backward())
            await rank.world.all_reduce(model[0].weight.grad)
            await rank.stream.launch(optimizer.step)
        except RuntimeError as error:
            return step, str(error)
    return None


@pytest.mark.parametrize(
    ("kind", "text"), [("link", "HCCS LINK ERROR"), ("retry-failed", "HCCL OP RETRY FAILED")]
)
async def test_a_fault_of_hccl_waits_for_the_collective_after_its_step(run, kind, text):
    done = await run(train, may_fail=True, faults=[f"{kind}:rank=1,step=1"])
    step, error = done.results[1]
    assert step == 1
    assert text in error
    assert done.log.chain(done.log.find("fault.injected")[0])[-2].event == "call.collective"


@pytest.mark.parametrize(
    ("target", "name"),
    [("param", "0.weight"), ("grad", "0.weight.grad"), ("optimizer", "0.weight.exp_avg")],
)
async def test_a_fault_names_the_tensor_that_it_hit(run, target, name):
    done = await run(
        train, ranks=1, faults=[f"bitflip:rank=0,step=2,target={target}"], unchecked=["damage"]
    )
    assert done.log.find("fault.injected")[0].tensor.removesuffix("_sq") == name
