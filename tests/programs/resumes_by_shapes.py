"""Recoveries that are hard to follow by shapes: `resumes_by_shapes.py CLASS FOLDER wide`."""

import sys

import safetensors.torch
import torch.distributed as dist
from support import ROOT
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(ROOT / "benchmarks/programs"))

from recovery_kit import FOLDER, InPlace, Restarted, main


class OnlyWeights(Restarted):
    """DDP's broadcast goes through a large buffer, which leaves even the biases with no values."""

    def state(self):
        safetensors.torch.save_file(self.model.state_dict(), FOLDER / f"weights {self.step}")

    def load(self, state):
        self.model.load_state_dict(safetensors.torch.load_file(FOLDER / f"weights {self.step}"))

    def resume(self):
        super().resume()
        self.replica = DistributedDataParallel(self.model)


class OverGloo(InPlace):
    """Takes its damaged weights to the host, where gloo writes the first rank's over them."""

    def build(self):
        super().build()
        self.hosts = dist.new_group(backend="gloo")

    def restore(self, snapshot):
        weights = snapshot["model"]
        if dist.get_rank():
            weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        for tensor in weights.values():
            dist.broadcast(tensor, 0, group=self.hosts)
        super().restore({**snapshot, "model": weights})


if __name__ == "__main__":
    main(globals())
