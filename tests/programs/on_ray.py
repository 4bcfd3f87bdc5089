"""Drivers for a Ray cluster of two nodes, with two NPUs each."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ray
import ray_train
import torch
from rank_kit import main, raises, say
from ray.air._internal.device_manager import get_torch_device_manager_by_context
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model


def on_the_cpu(epochs):
    """Train on the CPU, on two workers' batches of four taken together. Return the weights."""
    model = ray_train.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(epochs):
        for inputs, targets in torch.utils.data.DataLoader(ray_train.make_data(), batch_size=8):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return model.state_dict()


def check_the_manager(sees_its_peers):
    manager = get_torch_device_manager_by_context()
    assert type(manager).__name__ == "NPUTorchDeviceManager"
    assert manager.is_available() is True
    assert manager.supports_stream() is True
    [device] = manager.get_devices()
    [assigned] = ray.get_runtime_context().get_accelerator_ids()["NPU"]
    seen = (2, f"npu:{assigned}") if sees_its_peers else (1, "npu:0")
    assert (torch.npu.device_count(), str(device)) == seen
    manager.set_device(device)
    stream = manager.create_stream(device)
    with manager.get_stream_context(stream):
        assert manager.get_current_stream() == stream
    assert manager.get_current_stream() == torch.npu.default_stream(device)


def trains_as_on_the_cpu(folder, epochs, placement):
    """Train with Ray and compare with the CPU. Each worker notes the epochs it finds done."""

    def check_and_train(config):
        import ray_train  # afresh in the worker, with the example's own function

        check_the_manager(sees_its_peers=placement == "STRICT_PACK")
        done = 0
        if checkpoint := ray.train.get_checkpoint():
            done = state_in(checkpoint)["epochs"]
        with Path(f"{folder}.starts").open("a") as starts:
            starts.write(f"{done} ")
        ray_train.train(config)

    ray_train.train = check_and_train
    result = ray_train.fit(folder, epochs, placement_strategy=placement)
    torch.testing.assert_close(state_in(result.checkpoint)["model"], on_the_cpu(epochs))


def state_in(checkpoint):
    with checkpoint.as_directory() as saved:
        return torch.load(Path(saved, "state.pt"), map_location="cpu")


def core():
    """Check that Ray's own tasks and actors each get one NPU of their own."""
    resources = ray.cluster_resources()
    assert resources["NPU"] == 4
    assert resources["accelerator_type:Ascend910B3"] == 2

    def look():
        import torch

        total = torch.ones(3, device="npu").sum().item()
        node = ray.get_runtime_context().get_node_id()
        return node, os.environ["ASCEND_RT_VISIBLE_DEVICES"], torch.npu.device_count(), total

    @ray.remote(resources={"NPU": 1})
    class Holder:
        def look(self):
            return look()

    holders = [Holder.remote() for _ in range(3)]
    seen = ray.get([holder.look.remote() for holder in holders])
    seen.append(ray.get(ray.remote(resources={"NPU": 1}, max_calls=1)(look).remote()))
    assert len(set(seen)) == 4
    assert sorted(mask for _, mask, _, _ in seen) == ["0", "0", "1", "1"]
    for _, _, device_count, total in seen:
        assert device_count == 1
        assert total == 3
    for holder in holders:
        ray.kill(holder)


def default_backend(folder):
    """Check that Ray Train's default backend, gloo, refuses NPU tensors."""

    def train():
        check_the_manager(sees_its_peers=True)
        prepare_model(torch.nn.Linear(1, 1))

    scaling = ScalingConfig(
        num_workers=2, resources_per_worker={"NPU": 1}, placement_strategy="STRICT_PACK"
    )
    trainer = TorchTrainer(train, scaling_config=scaling, run_config=RunConfig(storage_path=folder))
    try:
        trainer.fit()
    except RuntimeError as error:
        with raises("No backend type associated with device type npu", Exception):
            raise error.__cause__ or error from None
    else:
        raise AssertionError("gloo took NPU tensors")


def v1(folder):
    """Run the cases that need the first version of Ray Train."""
    ray.init(runtime_env={"env_vars": {"RAY_TRAIN_V2_ENABLED": "0"}})
    assert "v2" not in TorchTrainer.__module__
    trains_as_on_the_cpu(f"{folder}/uce", 2, "STRICT_PACK")
    default_backend(folder)


def head(folder, *start_options):
    """Start Ray's head node, wait for the other node, and run every case."""
    subprocess.run(["ray", "start", "--head", *start_options], check=True, stdout=sys.stderr)
    say("up")
    ray.init()
    deadline = time.monotonic() + 120
    while len(ray.nodes()) < 2:
        assert time.monotonic() < deadline, "the second node has not joined"
        time.sleep(0.1)
    env = {**os.environ, "RAY_TRAIN_V2_ENABLED": "0"}
    subprocess.run([sys.executable, __file__, "v1", folder], check=True, env=env)
    trains_as_on_the_cpu(f"{folder}/kill", 3, "STRICT_SPREAD")
    trains_as_on_the_cpu(f"{folder}/link", 5, "STRICT_SPREAD")
    core()


if __name__ == "__main__":
    main(globals())
