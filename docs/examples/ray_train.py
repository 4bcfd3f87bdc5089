"""Ray Train on two NPU workers, which resumes from its last checkpoint after a fault."""

import os
import site
import tempfile
from pathlib import Path

# Ray reads this on import. With 0 it takes 127.0.0.1, and looks for no route to the internet.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1" if os.getenv("RAY_ADDRESS") else "0")

import ray.train
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model
from torch.utils.data import DataLoader, TensorDataset


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def make_data() -> TensorDataset:
    inputs = torch.linspace(-1, 1, 64).view(16, 4).sin()
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def train(config: dict) -> None:
    model = prepare_model(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = prepare_data_loader(DataLoader(make_data(), batch_size=4))
    done = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"), map_location="cpu")
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epochs"]
    for epoch in range(done + 1, config["epochs"] + 1):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
        with tempfile.TemporaryDirectory() as folder:
            torch.save({**state, "epochs": epoch}, Path(folder, "state.pt"))
            is_first = ray.train.get_context().get_world_rank() == 0
            checkpoint = Checkpoint.from_directory(folder) if is_first else None
            ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)


def fit(folder: str, epochs: int, **scaling: str) -> ray.train.Result:
    return TorchTrainer(
        train,
        train_loop_config={"epochs": epochs},
        torch_config=TorchConfig(backend="hccl"),  # Ray's default, gloo, takes no NPU tensors
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"NPU": 1}, **scaling),
        run_config=RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=1)),
    ).fit()


def start_ray_offline(home: str) -> None:
    """Even with statistics off, Ray asks cloud metadata addresses unless HOME has this file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # packages in the real HOME are still found
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0")
    ray.init(address="local", include_dashboard=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not os.getenv("RAY_ADDRESS"):
            start_ray_offline(scratch)
        print(f"final loss {fit(scratch, epochs=2).metrics['loss']:.6f}")
        ray.shutdown()
