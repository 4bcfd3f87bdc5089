"""What training frameworks do that a plain script does not."""

import argparse
import importlib
import subprocess
import tempfile
import warnings

import torch
from rank_kit import main, ones, raises, say


def flat_gradients():
    """Gradients are views of one buffer, and never in `.grad`."""
    model = torch.nn.Sequential(torch.nn.Linear(128, 128, False), torch.nn.Linear(128, 128, False))
    buffer = torch.zeros(2, 128, 128, device="npu")
    for parameter, view in zip(model.npu().parameters(), buffer, strict=True):
        parameter.main_grad = view
    torch.optim.SGD(model.parameters()).step()
    say(*(name for name, weight in model.named_parameters() if weight.main_grad.any()))


def wrapped_optimizer():
    """Only an object around the optimizer has the gradients."""
    wrapper = argparse.Namespace(inner=torch.optim.SGD([ones()]), grad_shards=[ones() * 0])
    wrapper.inner.step()
    assert wrapper.grad_shards[0].any()


def racing_on_a_combined_gradient():
    from torch_npu.optim import NpuFusedSGD

    weights = ones()
    weights.grad = ones()
    NpuFusedSGD([weights], lr=1).step()
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        weights.grad.mul_(2)
    weights.grad.sum()


def monitored():
    def smi(*words):
        say(subprocess.check_output(["npu-smi", "info", *words], text=True))

    torch.npu.set_device(1)
    torch.npu.mstx.mark("early")
    kept = torch.empty(100 << 20, dtype=torch.uint8, device="npu")
    with torch.npu.mstx.annotate("step", domain="train"), raises("UCE ERROR"):
        ones().cpu()
    smi()
    smi("-t", "board", "-i", "0")
    del kept


def written_for_cuda():
    importlib.import_module("torch.distributed.checkpoint")  # as it may be before the transfer
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch_npu.contrib import transfer_to_npu  # noqa: F401
    torch.cuda.set_device(torch.device("cuda", 1))
    with torch.device("cuda"):
        assert str(torch.ones(1).device) == "npu:1"
    with torch.cuda.device("cuda:0"):
        assert str(torch.fft.fftfreq(4, device="cuda").device) == "npu:0"
    own = type("Own", (torch.Generator,), {"extra": 1})("cuda")
    assert own.extra == 1
    assert own.device.type == "npu"
    assert not isinstance(torch.Generator(), type(own))
    assert torch.cuda.default_generators[1].device == torch.device("npu:1")
    assert torch.cuda.memory_allocated("cuda:0") == 0
    assert torch.cuda.get_rng_state(device="cuda").numel()
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled()
        assert torch.get_autocast_dtype("cuda") is torch.bfloat16
    with raises("must be npu device"):
        torch.ones(1).cuda(torch.device("cuda:0"))
    with raises("must be int", TypeError):
        torch.nn.Linear(1, 1).cuda(torch.device("cuda:0"))
    with raises("weights_npu_of_a_very_long_run_at_its_epoch_0010.pt", FileNotFoundError):
        torch.load("weights_cuda_of_a_very_long_run_at_its_epoch_0010.pt")
    with raises("set_task_queue_enable is not emulated"):
        torch.cuda.set_task_queue_enable(0)
    assert not hasattr(torch.cuda, "get_soc_version")
    assert torch.cuda.matmul is torch.npu.matmul
    scalers = importlib.import_module("torch.cuda.amp.grad_scaler")
    assert scalers.GradScaler is torch.npu.amp.GradScaler
    assert torch.amp.GradScaler("cuda").is_enabled()
    torch.cuda.random.set_rng_state(torch.cuda.random.get_rng_state("cuda:1"), "cuda:1")
    torch.cuda.memory._record_memory_history(None, device="cuda:1")
    torch.utils.deterministic.fill_uninitialized_memory = True
    check_custom_forward()
    check_checkpoint()

    alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    with raises("'str' object has no attribute 'type'", AttributeError):
        torch.distributed.init_process_group("nccl", device_id=1, **alone)
    with raises("doesn't have NCCL built in"):
        torch.distributed.init_process_group("NCCL", **alone)
    torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 1), **alone)
    assert torch.distributed.init_device_mesh("cuda", (1,)).device_type == "npu"
    assert torch.distributed.get_backend(torch.distributed.new_group(backend="nccl")) == "hccl"
    assert torch.distributed.group.WORLD._get_backend(torch.device("cuda")).size() == 1

    from accelerate.utils.imports import is_cuda_available

    assert torch.cuda.is_available() is True
    assert is_cuda_available() is False


def check_custom_forward():
    class Widened(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, tensor):
            return tensor @ tensor

    with torch.autocast("cuda"):
        assert Widened.apply(ones(dtype=torch.float16)).dtype is torch.float32


def check_checkpoint():
    """torch's writer would take the pretended CUDA for the device from which to copy."""
    from torch.distributed import checkpoint

    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save({"weight": ones()}, checkpoint_id=folder)
        checkpoint.load(loaded := {"weight": ones() * 0}, checkpoint_id=folder)
    assert loaded["weight"].tolist() == [1] * 4


if __name__ == "__main__":
    main(globals())
