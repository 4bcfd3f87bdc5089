"""Accelerate and the Transformers Trainer, on any number of ranks."""

import shutil
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.version import Version
from rank_kit import RANK, SIZE, main, say


def weights(model):
    return [parameter.detach().cpu() for parameter in model.parameters()]


def forget_state():
    """Reset Accelerate's singletons, so that the next `Accelerator` starts afresh."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def with_accelerate(folder):
    from accelerate import Accelerator
    from accelerate_train import train

    for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        models = []
        for name, epochs in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            accelerator = Accelerator(mixed_precision=precision)
            models.append(train(accelerator, folder / precision / name, epochs))
        assert str(accelerator.device) == (f"npu:{RANK}" if SIZE > 1 else "npu")
        assert accelerator.distributed_type == ("MULTI_NPU" if SIZE > 1 else "NO")
        assert isinstance(accelerator.scaler, torch.npu.amp.GradScaler) == (precision == "fp16")
        with accelerator.autocast():
            ones = torch.ones(1, 1, device=accelerator.device)
            assert (ones @ ones).dtype is dtype
        unbroken, halfway, resumed = map(weights, models)
        # An older Accelerate saves no state of the NPU's generator, so its dropout differs.
        is_exact = Version(version("accelerate")) >= Version("1.16")
        assert all(map(torch.equal, resumed, unbroken)) == is_exact
        assert not torch.equal(halfway[0], unbroken[0])
        forget_state()


def losses(trainer):
    """Train, and return the loss of each step."""
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_trainer(folder):
    from trainer_gpt2 import make_trainer

    def make(name, batch=8 // SIZE, **options):
        return make_trainer(folder / name, per_device_train_batch_size=batch, **options)

    steady = make("steady", dropout=0)
    assert steady.args.optim == (
        "adamw_torch_fused" if torch.__version__ >= "2.8" else "adamw_torch"
    )
    assert steady.args.device == torch.device("npu", RANK)
    found = losses(steady)
    if RANK == 0:
        say("losses", *found)

    unbroken = make("unbroken")
    assert losses(unbroken) != found
    for keeps_rng in (True, False):
        checkpoint = folder / f"rank {RANK} {keeps_rng}"
        unbroken.accelerator.wait_for_everyone()
        shutil.copytree(folder / "unbroken/checkpoint-2", checkpoint)
        if not keeps_rng:
            for file in checkpoint.glob("rng_state*"):
                file.unlink()
        resumed = make(f"resumed {keeps_rng}")
        resumed.train(resume_from_checkpoint=str(checkpoint))
        assert all(map(torch.equal, weights(resumed.model), weights(unbroken.model))) == keeps_rng
    if SIZE == 1:
        forget_state()
        on_cpu = make("cpu", dropout=0, use_cpu=True)
        say("losses", *losses(on_cpu))
        assert next(on_cpu.model.parameters()).is_cpu


def everything(folder):
    with_accelerate(Path(folder))
    with_trainer(Path(folder))


if __name__ == "__main__":
    main(globals())
