"""Unusual programs whose recovery is right: `correct_recoveries.py CLASS FOLDER`."""

import copy
import io
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recovery_kit import FOLDER, RANK, RANKS, WIDTH, InPlace, Restarted, RolledBack, layer, main
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler, swa_utils


class OwnCheckpoints(Restarted):
    def path(self):
        return FOLDER / f"checkpoint of rank {RANK}"

    def writes(self):
        return True

    def save(self):
        dist.barrier(device_ids=[RANK])
        torch.npu.synchronize()
        super().save()


class WithoutCheckpoints(Restarted):
    def save(self):
        pass


class Unseeded(WithoutCheckpoints):
    def seed(self):
        pass


class UnevenInputs(OwnCheckpoints):
    """An epoch is two optimizer steps on the first rank, and four on the second."""

    steps = 3

    def run(self):
        self.replica = DistributedDataParallel(self.model)
        super().run()

    def train_once(self):
        with self.replica.join():
            for _ in range(2 + 2 * RANK):
                self.optimizer.zero_grad()
                self.replica(self.batch()).square().mean().backward()
                self.optimizer.step()


class LocalSteps(OwnCheckpoints):
    """The replicas drift apart, and are averaged every third step."""

    def reduce(self):
        pass

    def update(self):
        super().update()
        if self.step % 3 == 2:
            for tensor in self.trained:
                dist.all_reduce(tensor.data, dist.ReduceOp.AVG)


class OuterOptimizer(OwnCheckpoints):
    def build(self):
        super().build()
        self.outer = nn.ParameterList(tensor.detach().clone() for tensor in self.trained)
        self.outer_optimizer = torch.optim.SGD(self.outer, lr=0.7, momentum=0.9, nesterov=True)

    def holders(self):
        return {**super().holders(), "outer": self.outer, "its optimizer": self.outer_optimizer}

    def reduce(self):
        pass

    def update(self):
        super().update()
        if self.step % 2:
            for outer, inner in zip(self.outer, self.trained, strict=True):
                outer.grad = outer.data - inner.data
                dist.all_reduce(outer.grad, dist.ReduceOp.AVG)
            self.outer_optimizer.step()
            for outer, inner in zip(self.outer, self.trained, strict=True):
                inner.data.copy_(outer.data)


class Experts(OwnCheckpoints):
    """The last layer is each rank's own."""

    def reduce(self):
        for tensor in self.trained[:2]:
            dist.all_reduce(tensor.grad)


class WithAverage(Restarted):
    def build(self):
        super().build()
        self.average = copy.deepcopy(self.model).requires_grad_(False)

    def holders(self):
        return {**super().holders(), "average": self.average}

    def update(self):
        super().update()
        for average, tensor in zip(self.average.parameters(), self.trained, strict=True):
            average.data.lerp_(tensor.data, 0.1)


class WithPlainAverage(InPlace):
    """The average is a list of tensors, in no module."""

    def build(self):
        super().build()
        self.averages = [tensor.detach().clone() for tensor in self.trained]

    def state(self):
        return {**super().state(), "averages": self.averages}

    def load(self, state):
        super().load(state)
        self.averages = [tensor.npu() for tensor in state["averages"]]

    def update(self):
        super().update()
        pairs = zip(self.averages, self.trained, strict=True)
        self.averages = [0.9 * average + 0.1 * tensor.data for average, tensor in pairs]


class AveragesEachEpoch(Restarted):
    """An epoch is three steps and an evaluation. The first update of the average is a copy."""

    def build(self):
        super().build()
        self.average = self.make_average()

    def make_average(self):
        return swa_utils.AveragedModel(self.model)

    def holders(self):
        return {**super().holders(), "average": self.average}

    def save(self):
        if self.step % 3 == 0:
            with torch.no_grad():
                self.loss()
                self.update_average()
            super().save()

    def update_average(self):
        self.average.update_parameters(self.model)


class AveragesByHand(AveragesEachEpoch):
    def make_average(self):
        return copy.deepcopy(self.model)

    def update_average(self):
        for average, tensor in zip(self.average.parameters(), self.trained, strict=True):
            average.lerp_(tensor, 3 / self.step)


class WithTargetNetwork(AveragesByHand):
    """The second model gives the targets, and takes the weights of the first after each epoch."""

    def update_average(self):
        self.average.load_state_dict(self.model.state_dict())

    def loss(self):
        inputs = self.batch()
        return (self.model(inputs) - self.average(inputs.flip(1)).detach()).square().mean()


class EvaluatesACopy(AveragesByHand):
    """The second model is overwritten before each use, and so need not be restored."""

    holders = Restarted.holders

    def update_average(self):
        self.average.load_state_dict(self.model.state_dict())
        self.average(self.batch())


class DropsRateEachEpoch(AveragesEachEpoch):
    def make_scheduler(self):
        return lr_scheduler.StepLR(self.optimizer, step_size=3)

    def update(self):
        self.optimizer.step()

    def update_average(self):
        self.scheduler.step()


class Scaled(Restarted):
    def build(self):
        super().build()
        self.scaler = torch.amp.GradScaler("npu", init_scale=4.0, growth_interval=3)

    def holders(self):
        return {**super().holders(), "scaler": self.scaler}

    def loss(self):
        return self.scaler.scale(super().loss())

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class KeepsItsScaler(Scaled):
    """A rollback leaves the scaler as the later steps have made it."""

    holders = RolledBack.holders
    snapshot, restore, run = RolledBack.snapshot, RolledBack.restore, RolledBack.run


class CarriesTensors(Restarted):
    """It restores its average, but not its logs, its statistics or its copy of early weights."""

    def build(self):
        super().build()
        self.averages = [tensor.detach().clone() for tensor in self.trained]
        self.early = [tensor.detach().clone() for tensor in self.trained]
        self.total, self.losses = torch.zeros((), device="npu"), torch.zeros(WIDTH, device="npu")
        self.batches = []

    def state(self):
        return {**super().state(), "averages": self.averages}

    def load(self, state):
        super().load(state)
        self.averages = [tensor.npu() for tensor in state["averages"]]

    def loss(self):
        loss = super().loss()
        self.total += loss.detach()
        self.losses[self.step] = loss.detach()
        self.batches.append(self.batch())
        return loss

    def update(self):
        super().update()
        for average, tensor in zip(self.averages, self.trained, strict=True):
            average.lerp_(tensor.data, 0.1)
        if self.step == 1:
            self.early = [tensor.detach().clone() for tensor in self.trained]


class Frozen(InPlace):
    def make_model(self):
        model = nn.Sequential(*(layer() for _ in range(6)))
        model[:-1].requires_grad_(False)
        return model


class Normalised(Restarted):
    """Each rank has statistics of its own, and all load the first rank's."""

    def make_model(self):
        return nn.Sequential(layer(), nn.BatchNorm1d(WIDTH), layer())

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8**step)


class Stepwise(Restarted):
    def make_scheduler(self):
        return lr_scheduler.StepLR(self.optimizer, step_size=6)


class LoadsOntoTheDevice(Restarted):
    """Adam's step counts were on the host, and are on the device after the load."""

    def load(self, state):
        super().load(state)
        for entry in self.optimizer.state.values():
            entry["step"] = entry["step"].npu()


class StrictSchedule(Restarted):
    def make_scheduler(self):
        def factor(step):
            assert step <= 7
            return 1 - step / 8

        return lr_scheduler.LambdaLR(self.optimizer, factor)


class ShiftedSchedule(Restarted):
    """The scheduler is not saved, but made anew with the steps that have gone before."""

    def resume(self):
        super().resume()
        first = self.step
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8 ** (first + step))

    def holders(self):
        return {"model": self.model, "optimizer": self.optimizer}


class RateByHand(Restarted):
    def update(self):
        self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + abs(self.step - 3))
        super().update()


class WarmsUpFirst(Restarted):
    def resume(self):
        if self.path().exists():
            self.train_once()
        super().resume()


class Accumulating(Restarted):
    def train_once(self):
        self.optimizer.zero_grad()
        for _ in range(3):
            self.loss().backward()
        self.reduce()
        self.update()


class TwoModels(Restarted):
    def build(self):
        super().build()
        self.critic = nn.Linear(WIDTH, 1).npu()
        self.critics_optimizer = torch.optim.RMSprop(self.critic.parameters())

    def holders(self):
        return {**super().holders(), "critic": self.critic, "its own": self.critics_optimizer}

    def train_once(self):
        self.critics_optimizer.zero_grad()
        self.critic(self.model(self.batch()).detach()).square().mean().backward()
        for tensor in self.critic.parameters():
            dist.all_reduce(tensor.grad)
        self.critics_optimizer.step()
        super().train_once()


class WithDropout(OwnCheckpoints):
    def make_model(self):
        return nn.Sequential(layer(), nn.Dropout(0.5), layer())

    def state(self):
        return {**super().state(), "random": torch.npu.get_rng_state()}

    def load(self, state):
        super().load(state)
        torch.npu.set_rng_state(state["random"])


class FullySharded(Restarted):
    def make_model(self):
        return fully_shard(super().make_model().npu())

    def reduce(self):
        pass

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load(self, state):
        saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **saved)

    def save(self):
        dcp.save(self.state(), checkpoint_id=FOLDER / str(self.step))

    def resume(self):
        if whole := [int(path.parent.name) for path in FOLDER.glob("*/.metadata")]:
            self.step, state = max(whole), self.state()
            dcp.load(state, checkpoint_id=FOLDER / str(self.step))
            self.load(state)


class ShardedOptimizer(InPlace):
    """Each rank steps its share of the parameters, and sends it to the others."""

    def make_optimizer(self):
        return torch.optim.Adam(self.trained[RANK::RANKS], lr=0.01)

    def update(self):
        super().update()
        for position, tensor in enumerate(self.trained):
            dist.broadcast(tensor.data, position % RANKS)


class ByHand(InPlace):
    def make_optimizer(self):
        return None

    def update(self):
        for tensor in self.trained:
            tensor.data -= 0.01 * tensor.grad


class Rebuilding(InPlace):
    """Recovers into a new model and optimizer, and keeps the damaged ones to look at."""

    def restore(self, snapshot):
        self.damaged = self.model, self.optimizer
        self.build()
        super().restore(snapshot)


class FromReplica(InPlace):
    source = 0

    def recover(self, monitor):
        message = [None]
        if self.source == RANK:
            self.step = max(self.snapshots)
            message = [(self.step, self.sent())]
        dist.broadcast_object_list(message, self.source)
        self.step, state = message[0]
        self.restore(state)

    def sent(self):
        return self.snapshots[self.step]


class ThroughNumpy(InPlace):
    """Takes the damaged weights to the host, and overwrites them there with no torch op."""

    def restore(self, snapshot):
        snapshot = copy.deepcopy(snapshot)
        for name, tensor in self.model.state_dict().items():
            staged = tensor.cpu()
            staged.numpy()[:] = snapshot["model"][name].numpy()
            snapshot["model"][name] = staged
        self.load(snapshot)


class DumpsToMemory(InPlace):
    """Serialises the damaged state, as for a report, and throws that away."""

    def restore(self, snapshot):
        torch.save(self.state(), io.BytesIO())
        super().restore(snapshot)
        torch.save(self.state(), FOLDER / f"restored on rank {RANK}")


class SpareModels(InPlace):
    """Keeps its snapshots in two more models on the device, by turns."""

    def build(self):
        super().build()
        self.spares = [copy.deepcopy(self.model) for _ in range(2)]

    def update(self):
        super().update()
        self.spares[self.step % 2].load_state_dict(self.model.state_dict())


class FlatGradients(InPlace):
    """The gradients are views of one buffer, whose padding nothing ever overwrites."""

    def build(self):
        super().build()
        sizes = [tensor.numel() for tensor in self.trained]
        self.flat = torch.zeros(sum(sizes) + 8192, device="npu")
        for tensor, part in zip(self.trained, self.flat[: sum(sizes)].split(sizes), strict=True):
            tensor.grad = part.view_as(tensor)

    def reduce(self):
        dist.all_reduce(self.flat)
        self.flat /= RANKS


class SkipsBadSteps(InPlace):
    """Goes on with the gradients that it has, but the scaler finds their NaN and skips the step."""

    is_fused = False

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("npu", init_scale=4.0)
        return torch.optim.Adam(self.trained, lr=0.01, fused=self.is_fused)

    def loss(self):
        return self.scaler.scale(super().loss())

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def recover(self, monitor):
        self.scaler.update(4.0)
        super().recover(monitor)
        self.trained[0].grad[0, 0] = torch.nan
        self.reduce()
        self.update()


class SkipsWithinTheKernel(SkipsBadSteps):
    is_fused = True


class KeepsItsLosses(RolledBack):
    """Its record of the losses has the damaged steps too."""

    def build(self):
        super().build()
        self.losses, self.total = [], torch.zeros((), device="npu")

    def loss(self):
        loss = super().loss()
        self.losses.append(loss.detach())
        self.total += loss.detach()
        return loss

    def finish(self):
        self.record = torch.stack([*self.losses, self.total])
        super().finish()


class EndsWithItsBest(InPlace):
    def run(self):
        self.best = self.snapshot()["model"]
        super().run()
        self.model.load_state_dict(self.best)


class SlowData(InPlace):
    def batch(self):
        time.sleep(7 if (RANK, self.step) == (0, 5) else 0)
        return super().batch()


class SlowMonitor(InPlace):
    patience = 20


if __name__ == "__main__":
    main(globals())
