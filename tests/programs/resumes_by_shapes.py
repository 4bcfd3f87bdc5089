"""Resumes from safetensors, and then wraps DDP: `resumes_by_shapes.py CLASS FOLDER wide`."""

import sys

import safetensors.torch
from support import ROOT
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(ROOT / "benchmarks/programs"))

from recovery_kit import FOLDER, Restarted, main


class OnlyWeights(Restarted):
    """DDP's broadcast goes through a large buffer, which leaves even the biases with no values."""

    def state(self):
        safetensors.torch.save_file(self.model.state_dict(), FOLDER / f"weights {self.step}")

    def load(self, state):
        self.model.load_state_dict(safetensors.torch.load_file(FOLDER / f"weights {self.step}"))

    def resume(self):
        super().resume()
        self.replica = DistributedDataParallel(self.model)


if __name__ == "__main__":
    main(globals())
