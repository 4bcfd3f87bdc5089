"""Recoveries that are hard to follow by shapes: `resumes_by_shapes.py CLASS FOLDER wide`."""

import sys

import numpy
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import ROOT
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(ROOT / "benchmarks/programs"))

from recovery_kit import FOLDER, RANK, InPlace, Restarted, layer, main, on_host

EARLY = FOLDER / "early"
# As `from_pretrained` does, this loads weights before the first use of a device.
PRETRAINED = torch.load(EARLY, map_location="cpu") if EARLY.exists() else None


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


class WrongPrefix(Restarted):
    """Loads no weight, since no key fits. DDP then sends the first rank's new ones to all."""

    def load(self, state):
        weights = {f"module.{name}": tensor for name, tensor in state["model"].items()}
        self.model.load_state_dict(weights, strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.replica = DistributedDataParallel(self.model)


class EachWay(Restarted):
    """Restores each layer by another way, and leaves out one that no step changes."""

    ways = "early safetensors dcp numpy gloo broadcast message sum arithmetic half rows unused"

    def build(self):
        super().build()
        self.hosts = dist.new_group(backend="gloo")
        weights = (tensor.data for tensor in self.trained)
        self.weights = dict(zip(self.ways.split(), weights, strict=True))

    def make_model(self):
        return torch.nn.Sequential(*(layer() for _ in self.ways.split()))

    def make_optimizer(self):
        *used, unused = self.trained
        return torch.optim.Adam([{"params": used}, {"params": [unused], "lr": 0}], lr=0.01)

    def state(self):
        weights = on_host(self.weights)
        torch.save(weights["early"], EARLY)
        safetensors.torch.save_file({"weight": weights["safetensors"]}, FOLDER / "safetensors")
        dcp.save({"weight": weights["dcp"]}, checkpoint_id=FOLDER / "dcp", no_dist=True)
        numpy.save(FOLDER / "array.npy", weights["numpy"].numpy())
        return weights, self.optimizer.state_dict()

    def load(self, state):
        (saved, optimizer), own = state, self.weights
        self.optimizer.load_state_dict(optimizer)
        own["early"].copy_(PRETRAINED)
        own["safetensors"].copy_(safetensors.torch.load_file(FOLDER / "safetensors")["weight"])
        dcp.load({"weight": own["dcp"]}, checkpoint_id=FOLDER / "dcp", no_dist=True)
        own["arithmetic"].mul_(0).add_(saved["arithmetic"].npu())
        own["half"].copy_(saved["half"].npu().bfloat16())
        for rows, saved_rows in zip(own["rows"].chunk(8), saved["rows"].chunk(8), strict=True):
            rows.copy_(saved_rows)

        staged = own["numpy"].cpu()
        staged.numpy()[:] = numpy.load(FOLDER / "array.npy")
        own["numpy"].copy_(staged)
        staged = own["gloo"].cpu() if RANK else saved["gloo"]
        dist.broadcast(staged, 0, group=self.hosts)
        own["gloo"].copy_(staged)

        if RANK == 0:
            for way in ("broadcast", "message", "sum"):
                own[way].copy_(saved[way])
            dist.send(own["message"], 1)
        else:
            dist.recv(own["message"], 0)
            own["sum"].mul_(0)
        dist.broadcast(own["broadcast"], 0)
        dist.all_reduce(own["sum"])


if __name__ == "__main__":
    main(globals())
