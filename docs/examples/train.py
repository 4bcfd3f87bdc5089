"""Data-parallel training on Ascend NPUs that recovers in place, in the manner of MindIO TFT.

Nothing here knows of the emulator:

    npu-async run --nproc 4 --fault uce:rank=1,step=3,target=param docs/examples/train.py
"""

import gc
import hashlib
import io
import itertools
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import torch_npu

os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"] = "0"  # the watchdog would end a faulty rank
RANK, RANKS, DEVICE = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
STEPS, BATCH, MAX_RECOVERIES = 8, 16, 8
DEVICE_ERRORS = (
    *("UCE ERROR", "HBM MULTI BIT ECC", "FORCE STOP"),
    *("HCCS LINK ERROR", "HCCL OP RETRY FAILED", "SUSPECT REMOTE ERROR"),
)


class Trainer:
    def __init__(self):
        torch.manual_seed(0)  # the same weights on every rank
        layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        self.model = torch.nn.Sequential(*layers).npu()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        inputs = torch.randn(RANKS, 4 * STEPS * BATCH, 16)[RANK]
        self.loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), BATCH)
        self.batches = iter(self.loader)
        self.step = 0
        self.intact = True  # the weights and the optimizer's state are those of `step`
        self.updating = threading.Lock()

    def train(self):
        replica = DistributedDataParallel(self.model, device_ids=[DEVICE], init_sync=False)
        while self.step < STEPS:
            inputs, targets = (tensor.npu() for tensor in next(self.batches))
            self.optimizer.zero_grad()
            torch.nn.functional.mse_loss(replica(inputs), targets).backward()
            torch.npu.synchronize()  # the host runs ahead; now the gradients are really there
            with self.updating:  # no stop may cut an update in two
                torch.npu.synchronize()
                self.intact = False
                self.optimizer.step()
                torch.npu.synchronize()
                self.step, self.intact = self.step + 1, True
        dist.barrier(device_ids=[DEVICE])  # stay until no one can need this replica

    def repair(self, source):
        """Take the state of a rank that has it intact."""
        saved = io.BytesIO()
        if source == RANK:
            torch.save((self.model.state_dict(), self.optimizer.state_dict(), self.step), saved)
        message = [saved.getvalue()]
        dist.broadcast_object_list(message, source)
        if source != RANK:
            weights, state, step = torch.load(io.BytesIO(message[0]), map_location="cpu")
            with self.updating:
                self.intact = False
                self.model.load_state_dict(weights)  # a copy also clears the mark of unsafe data
                self.optimizer.load_state_dict(state)
                torch.npu.synchronize()
                self.step, self.intact = step, True

    def rewind(self):
        self.batches = itertools.islice(self.loader, self.step, None)


class Monitor(threading.Thread):
    """Stops and restarts the device when any rank reports a fault. It talks through the store."""

    def __init__(self, trainer):
        super().__init__(daemon=True)
        self.trainer = trainer
        self.store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.round = 0
        self.exchanges = itertools.count()
        self.finished = threading.Event()
        self.handover = threading.Barrier(2)
        self.source = 0

    def recover(self):
        """Report the training thread's fault, and return the rank to repair from."""
        self.store.set(f"fault/{self.round}", "")
        self.handover.wait()
        self.handover.wait()
        return self.source

    def run(self):
        torch.npu.set_device(DEVICE)
        while not self.finished.wait(0.02):
            if self.store.check([f"fault/{self.round}"]):
                try:
                    self.recover_device()
                except BaseException:
                    self.handover.abort()
                    raise

    def recover_device(self):
        self.stop()
        self.handover.wait()  # the training thread has seen its error, or FORCE STOP
        while not all(self.exchange(self.restart())):
            self.stop()  # on every rank, since one rank's stop suspends all links again
        time.sleep(0.1 * (2**self.round - 1))  # a link may need time to come back
        steps = self.exchange(self.trainer.step if self.trainer.intact else -1)
        if max(steps) < 0:
            raise RuntimeError("no rank has an intact replica")
        self.source = steps.index(max(steps))
        self.round += 1
        self.handover.wait()

    def stop(self):
        with self.trainer.updating:
            while torch_npu.npu.stop_device(DEVICE) != 0:
                self.trainer.intact = False  # a second fault, and nothing says what it hit
        self.exchange(0)

    def restart(self):
        """Check and restart the device. Return False if a second fault strikes."""
        try:
            level = torch_npu.npu.check_uce_in_memory(DEVICE)
            if level == 1:
                raise RuntimeError("the fault is in memory that cannot be repaired")
            self.trainer.intact &= level != 3  # 2 is temporary memory, 3 a live tensor
            dist.reinit_process_group(None, rebuild_link=False)
            torch_npu.npu.restart_device(DEVICE)
        except RuntimeError as error:
            if not any(tag in str(error) for tag in DEVICE_ERRORS):
                raise
            return False
        return True

    def exchange(self, value):
        """Wait for all ranks, and return the value that each has given."""
        key = f"exchange/{next(self.exchanges)}"
        self.store.set(f"{key}/{RANK}", str(int(value)))
        return [int(self.store.get(f"{key}/{rank}")) for rank in range(RANKS)]


def main():
    torch.npu.set_device(DEVICE)
    dist.init_process_group("hccl")
    dist.barrier(device_ids=[DEVICE])  # connects; a stop cannot release a rank that is connecting
    trainer = Trainer()
    monitor = Monitor(trainer)
    monitor.start()
    source = None
    while True:
        try:
            if source is not None:
                trainer.repair(source)
                trainer.rewind()
            trainer.train()
            break
        except RuntimeError as error:
            tags = [tag for tag in DEVICE_ERRORS if tag in str(error)]
            if not tags or monitor.round >= MAX_RECOVERIES:
                monitor.finished.set()
                monitor.join(1)  # Python aborts if it exits while a thread is in the store
                raise
            sys.stderr.write(f"rank {RANK}, step {trainer.step + 1}: {tags[0]}\n")
            source = monitor.recover()
        gc.collect()  # lets go of the old replica, and of the step that failed
    monitor.finished.set()
    monitor.join()

    weights = torch.cat([part.detach().flatten() for part in trainer.model.parameters()]).cpu()
    fingerprints = monitor.exchange(int(hashlib.sha256(weights.numpy()).hexdigest()[:12], 16))
    if RANK == 0:
        print("weights by rank:", *(f"{value:012x}" for value in fingerprints))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
