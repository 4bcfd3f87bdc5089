"""Recoveries of a job whose state takes 48 of a device's 61 GiB: `full_device.py CLASS FOLDER`."""

import sys

import torch
from support import ROOT
from torch import nn

sys.path.append(str(ROOT / "benchmarks/programs"))

from recovery_kit import InPlace, main

SIDE = 1 << 14  # A weight takes 1 GiB.


class InTurn(InPlace):
    """Copies its snapshot back from the host, a tensor at a time."""

    steps = 4

    def make_model(self):
        return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(12)))

    def make_optimizer(self):
        return torch.optim.Adam(self.trained, foreach=False)

    def batch(self):
        return torch.ones(8, SIDE, device="npu")

    def restore(self, snapshot):
        self.model.load_state_dict(snapshot["model"])
        self.optimizer.state.clear()
        self.optimizer.load_state_dict(snapshot["optimizer"])


class AllAtOnce(InTurn):
    """Keeps a clone of the optimizer's state on the device meanwhile, in case the repair fails."""

    def restore(self, snapshot):
        entries = self.optimizer.state.values()
        self.former = [tensor.clone() for entry in entries for tensor in entry.values()]
        super().restore(snapshot)


if __name__ == "__main__":
    main(globals())
