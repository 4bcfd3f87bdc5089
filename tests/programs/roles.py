"""Jobs of several roles, whose processes are alive together and share two devices."""

import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rank_kit import main, ones, summed

FORK = multiprocessing.get_context("fork")


def meet(rank, folder, name):
    torch.npu.set_device(rank)
    ones()  # The process uses a device before it can know its rank.
    dist.init_process_group("hccl", f"file://{folder}/{name}", rank=rank, world_size=2)
    summed()


def train(folder, restores_the_optimizer=True):
    """Train for four steps, from the checkpoint if there is one."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    path, done = Path(folder, f"saved{dist.get_rank()}"), 0
    if path.exists():
        done, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        if restores_the_optimizer:
            optimizer.load_state_dict(moments)
    for step in range(done, 4):
        optimizer.zero_grad()
        model(ones() * step).square().sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        summed()
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), path)
        summed()


def trainer(rank, folder, name, together, **options):
    meet(rank, folder, name)
    together()
    train(folder, **options)


def rollout(rank, folder, name, together):
    meet(rank, folder, name)
    together()
    for _ in range(12):
        assert summed() == 2


def start_world(function, folder, name, together, title=None, **options):
    """Start two ranks, which have names of their own if there is a title."""
    processes = [
        FORK.Process(
            target=function,
            name=title and f"{title}-{rank}",
            args=(rank, folder, name, together),
            kwargs=options,
        )
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    return processes


def has_succeeded(processes):
    """Wait for a world, and end all of it once one process has failed."""
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            for process in processes:
                process.kill()
        multiprocessing.connection.wait(running)
    return not any(process.exitcode for process in processes)


def share_devices():
    for name in ("RANK", "MASTER_PORT"):
        os.environ.pop(name, None)
    os.environ["HCCL_NPU_SOCKET_PORT_RANGE"] = os.environ["HCCL_HOST_SOCKET_PORT_RANGE"] = "auto"


def three_worlds(folder, restart="no"):
    """Run a trainer beside two worlds of rollouts, and perhaps restart a trainer that fails."""
    share_devices()
    together = FORK.Barrier(6).wait
    worlds = [start_world(rollout, folder, name, together, "Rollout") for name in "ab"]
    has_trained = has_succeeded(start_world(trainer, folder, "first", together))
    if not has_trained and restart != "no":
        options = {"restores_the_optimizer": restart == "well"}
        has_trained = has_succeeded(start_world(trainer, folder, "again", int, **options))
    have_served = [has_succeeded(world) for world in reversed(worlds)]
    sys.exit(0 if has_trained and all(have_served) else 1)


def one_world_of_two_roles(folder):
    def named_outright(rank):
        os.environ["NPU_ASYNC_ROLE"] = ("actor", "critic")[rank]
        rollout(rank, folder, "store", int)

    share_devices()
    processes = [FORK.Process(target=named_outright, args=(rank,)) for rank in range(2)]
    for process in processes:
        process.start()
    sys.exit(0 if has_succeeded(processes) else 1)


def one_role(folder):
    share_devices()
    sys.exit(0 if has_succeeded(start_world(rollout, folder, "store", int)) else 1)


def on_ray():
    """Run two actors of different classes, neither of which has a process group, and a task."""
    import ray

    def work():
        return sum(torch.ones(2, device="npu").sum().item() for _ in range(5))

    class Learner:
        def work(self):
            return work()

    class Sampler:
        async def work(self):
            return work()

    ray.init(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
    shared = {"num_cpus": 0, "resources": {"NPU": 0.25}}
    actors = [ray.remote(**shared)(kind).remote() for kind in (Learner, Sampler)]
    ray.get(ray.remote(**shared, max_calls=1)(work).remote())
    for actor in actors:
        ray.get(actor.work.remote())


if __name__ == "__main__":
    main(globals())
