"""A small data-parallel job, and three ways to recover it. Subclasses break or vary one thing."""

import copy
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_npu

os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"] = "0"
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[2])
# From this width on, even half of a weight is large enough to have no values by shapes.
WIDTH = 384 if "wide" in sys.argv[3:] else 16
HAS_BIASES = "no-biases" not in sys.argv[3:]
DEVICE_ERRORS = ("UCE ERROR", "ECC", "FORCE STOP", "LINK ERROR")


def on_host(value):
    """Return a deep copy of a value, with its tensors on the host."""
    return copy.deepcopy(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value))


def layer():
    return nn.Linear(WIDTH, WIDTH, bias=HAS_BIASES)


class Job:
    steps = 7

    def __init__(self):
        self.step = 0
        self.build()

    def build(self):
        self.seed()
        self.model = self.make_model().npu()
        self.trained = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        self.optimizer = self.make_optimizer()
        self.scheduler = self.make_scheduler()

    def seed(self):
        torch.manual_seed(0)

    def make_model(self):
        return nn.Sequential(layer(), nn.Tanh(), layer())

    def make_optimizer(self):
        return torch.optim.Adam(self.trained, lr=0.01)

    def make_scheduler(self):
        return None

    def holders(self):
        """Return the objects whose state a checkpoint holds, by name."""
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def state(self):
        return {name: part.state_dict() for name, part in self.holders().items()}

    def load(self, state):
        for name, part in self.holders().items():
            part.load_state_dict(state[name])

    def batch(self):
        seed = torch.Generator().manual_seed(100 * self.step + RANK)
        return torch.randn(8, WIDTH, generator=seed).npu()

    def loss(self):
        inputs = self.batch()
        return (self.model(inputs) - inputs.flip(1)).square().mean()

    def reduce(self):
        for tensor in self.trained:
            dist.all_reduce(tensor.grad)

    def update(self):
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    def train_once(self):
        self.model.zero_grad(set_to_none=False)
        self.loss().backward()
        self.reduce()
        self.update()

    def finish(self):
        dist.barrier(device_ids=[RANK])


class Restarted(Job):
    """Writes a checkpoint after each step, and reads it when its process starts again."""

    def path(self):
        return FOLDER / "checkpoint"

    def writes(self):
        return RANK == 0

    def save(self):
        if self.writes():
            torch.save((self.step, self.state()), f"{self.path()}~")
            os.replace(f"{self.path()}~", self.path())
        dist.barrier(device_ids=[RANK])

    def resume(self):
        if self.path().exists():
            self.step, state = torch.load(self.path(), map_location="cpu")
            self.load(state)

    def run(self):
        self.resume()
        while self.step < self.steps:
            self.train_once()
            self.step += 1
            self.save()
        self.finish()


class RolledBack(Job):
    """Keeps a snapshot of each step. Its own check after step 5 sends it back to step 2."""

    def snapshot(self):
        return on_host(self.state())

    def restore(self, snapshot):
        self.load(copy.deepcopy(snapshot))

    def run(self):
        snapshots, has_gone_back = {}, False
        while self.step < self.steps:
            snapshots[self.step] = self.snapshot()
            self.train_once()
            self.step += 1
            if self.step == 5 and not has_gone_back:
                self.step, has_gone_back = 2, True
                self.restore(snapshots[self.step])
        self.finish()


class InPlace(RolledBack):
    """A monitor thread stops and restarts the device, and all go back to their last common step."""

    patience = None  # seconds with no step, after which the monitor takes the job to hang

    def run(self):
        self.snapshots = {0: self.snapshot()}
        monitor = Monitor(self)
        monitor.start()
        try:
            self.train_and_recover(monitor)
        except BaseException:
            monitor.is_over.set()
            monitor.join(1)  # Python aborts if it exits while a thread is in the store.
            raise
        monitor.is_over.set()
        monitor.join()
        monitor.gather("end")

    def train_and_recover(self, monitor):
        is_recovering = False
        while True:
            try:
                if is_recovering:
                    self.recover(monitor)
                while self.step < self.steps:
                    self.train_once()
                    self.snapshots[self.step + 1] = self.snapshot()
                    self.step += 1
                self.finish()
                break
            except RuntimeError as error:
                if monitor.round > 3 or not any(text in str(error) for text in DEVICE_ERRORS):
                    raise
                monitor.report()
                is_recovering = True

    def recover(self, monitor):
        self.step = min(monitor.gather(f"step {monitor.round}", max(self.snapshots)))
        self.snapshots = {self.step: self.snapshots[self.step]}
        self.restore(self.snapshots[self.step])


class Monitor(threading.Thread):
    """Restarts the device when any rank reports an error or seems to hang."""

    def __init__(self, job):
        super().__init__(daemon=True)
        self.job, self.round = job, 0
        self.store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.is_over, self.handover = threading.Event(), threading.Barrier(2)

    def gather(self, key, value=0):
        """Wait for all ranks at this key of the store, and return each one's value."""
        self.store.set(f"{key}/{RANK}", str(value))
        return [int(self.store.get(f"{key}/{rank}")) for rank in range(RANKS)]

    def report(self):
        """Tell the monitor of an error, and wait until it has restarted the device."""
        self.has_error = True
        self.handover.wait()
        self.handover.wait()

    def run(self):
        torch.npu.set_device(RANK)
        self.has_error, seen, since = False, None, time.monotonic()
        while not self.is_over.wait(0.02):
            if seen != (self.job.step, self.round):
                seen, since = (self.job.step, self.round), time.monotonic()
            hangs = self.job.patience is not None and time.monotonic() - since > self.job.patience
            if self.has_error or hangs:
                self.store.set(f"fault {self.round}", "")
            if self.store.check([f"fault {self.round}"]):
                self.restart_device()

    def restart_device(self):
        torch_npu.npu.stop_device(RANK)
        self.gather(f"stopped {self.round}")
        self.handover.wait()
        torch_npu.npu.check_uce_in_memory(RANK)
        dist.reinit_process_group(None, rebuild_link=False)
        torch_npu.npu.restart_device(RANK)
        self.gather(f"restarted {self.round}")
        self.round, self.has_error = self.round + 1, False
        self.handover.wait()


def main(jobs):
    """Run the job that the command line names.

    The job is a local of this function, so all its state has died when the process ends.
    """
    torch.npu.set_device(RANK)
    dist.init_process_group("hccl")
    dist.barrier(device_ids=[RANK])
    jobs[sys.argv[1]]().run()
    dist.destroy_process_group()
