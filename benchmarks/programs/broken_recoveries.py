"""Programs that end well after a wrong recovery: `broken_recoveries.py CLASS FOLDER`."""

import multiprocessing
import pickle

import correct_recoveries as correct
import numpy
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recovery_kit import FOLDER, RANK, WIDTH, InPlace, Job, Restarted, RolledBack, main, on_host


class Forgetting:
    forgotten = ""

    def load(self, state):
        for name, part in self.holders().items():
            if name != self.forgotten:
                part.load_state_dict(state[name])


class ForgetsOptimizer(Forgetting, Restarted):
    forgotten = "optimizer"


class ForgetsWeights(Forgetting, Restarted):
    forgotten = "model"


class ForgetsSchedule(Forgetting, correct.Normalised):
    forgotten = "scheduler"


class ForgetsWhenTheRateDrops(Forgetting, correct.Stepwise):
    forgotten = "scheduler"


class ForgetsAverage(Forgetting, correct.WithAverage):
    forgotten = "average"


class ForgetsAverageOfOneEpoch(Forgetting, correct.AveragesEachEpoch):
    forgotten = "average"


class ForgetsAverageByHand(Forgetting, correct.AveragesByHand):
    forgotten = "average"


class ForgetsTargetNetwork(Forgetting, correct.WithTargetNetwork):
    forgotten = "average"


class ForgetsScheduleOfOneEpoch(Forgetting, correct.DropsRateEachEpoch):
    forgotten = "scheduler"


class ForgetsScaler(Forgetting, correct.Scaled):
    forgotten = "scaler"


class ForgetsOneOfTwoAdams(Forgetting, Restarted):
    """Each layer has an optimizer, and their parameters have the same shapes."""

    forgotten = "optimizer"

    def make_optimizer(self):
        self.second = torch.optim.Adam(self.trained[2:], lr=0.01)
        return torch.optim.Adam(self.trained[:2], lr=0.01)

    def holders(self):
        return {**super().holders(), "second": self.second}

    def update(self):
        self.second.step()
        super().update()


class WarmsUpAgain(Restarted):
    def writes(self):
        return RANK == 0 and self.step % 2 == 0

    def resume(self):
        super().resume()
        self.first = self.step

    def update(self):
        self.optimizer.param_groups[0]["lr"] = 0.001 * (1 + self.step - self.first)
        super().update()


class ForgetsOuterOptimizer(Forgetting, correct.OuterOptimizer):
    forgotten = "its optimizer"


class ForgetsSecondModel(Forgetting, correct.TwoModels):
    forgotten = "critic"


class KeepsLaterOptimizerShard(Forgetting, correct.ShardedOptimizer):
    forgotten = "optimizer"


class RollsBackOnlyWeights(Forgetting, RolledBack):
    forgotten = "optimizer"


class ForgetsBuffers(correct.Normalised):
    def load(self, state):
        state["model"].update(self.model.named_buffers())
        super().load(state)


class ForgetsRateSetByHand(Restarted):
    def update(self):
        super().update()
        self.optimizer.param_groups[0]["lr"] *= 0.9

    def load(self, state):
        state["optimizer"]["param_groups"][0]["lr"] = 0.01
        super().load(state)


class ForgetsShardedOptimizer(correct.FullySharded):
    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.state.clear()


class SavesOnlyFirstExperts(Restarted):
    reduce = correct.Experts.reduce


class ResumesFromOwnStep(correct.OwnCheckpoints):
    """The second rank saves less often, and all take the step number from the first."""

    def writes(self):
        return RANK == 0 or self.step % 3 == 0

    def resume(self):
        super().resume()
        step = torch.tensor([self.step], device="npu")
        dist.broadcast(step, 0)
        self.step = int(step)


class HangsAfterOwnStep(ResumesFromOwnStep):
    """Each goes on with its own step number, so the first rank ends while the second waits."""

    resume = Restarted.resume


class RestoresOnlyTrainable(correct.Frozen):
    def load(self, state):
        for name, tensor in self.model.named_parameters():
            if tensor.requires_grad:
                tensor.data.copy_(state["model"][name])
        self.optimizer.load_state_dict(state["optimizer"])


class StepsWithOldGradients(InPlace):
    def recover(self, monitor):
        super().recover(monitor)
        self.reduce()
        self.update()
        self.step += 1


class RestoresNothingByHand(correct.ByHand):
    def load(self, state):
        pass


class RestoresFromDamagedCopy(InPlace):
    def restore(self, snapshot):
        super().restore({**snapshot, "model": on_host(self.model.state_dict())})


class RepairsFromDamagedReplica(correct.FromReplica):
    source = 1

    def sent(self):
        return on_host(self.state())


class RestoresHalfOfFlatWeights(InPlace):
    def restore(self, snapshot):
        flat = torch.nn.utils.parameters_to_vector(self.trained).detach()
        saved = torch.nn.utils.parameters_to_vector(snapshot["model"].values())
        flat[:8] = saved[:8].npu()
        super().restore(snapshot)
        torch.nn.utils.vector_to_parameters(flat, self.trained)


class RollsBackAllButPlainAverage(RolledBack):
    def build(self):
        super().build()
        self.averages = [tensor.detach().clone() for tensor in self.trained]

    def update(self):
        super().update()
        pairs = zip(self.averages, self.trained, strict=True)
        self.averages = [0.9 * average + 0.1 * tensor.data for average, tensor in pairs]


class NeverNotices(correct.WithoutCheckpoints):
    pass


class HasNoModule(Job):
    def build(self):
        self.seed()
        self.weights = torch.randn(WIDTH, WIDTH).npu()

    def run(self):
        for self.step in range(self.steps):  # noqa: B020
            inputs = self.batch()
            gradient = inputs.T @ (inputs @ self.weights - inputs)
            del inputs  # or the fault could hit it, when it is no longer needed
            dist.all_reduce(gradient)
            self.weights = self.weights - 0.01 * gradient


class SavesBeforeRestoring(InPlace):
    def restore(self, snapshot):
        self.write(self.model.state_dict(), FOLDER / f"rank {RANK}")
        super().restore(snapshot)

    def write(self, weights, path):
        torch.save(weights, path)


class SavesSafetensors(SavesBeforeRestoring):
    def write(self, weights, path):
        safetensors.torch.save_file(weights, path)


class SavesDistributed(SavesBeforeRestoring):
    def write(self, weights, path):
        dcp.save(weights, checkpoint_id=path, no_dist=True)


class SavesArrays(SavesBeforeRestoring):
    def write(self, weights, path):
        numpy.savez(path, **{name: tensor.cpu().numpy() for name, tensor in weights.items()})


class SavesPickle(SavesBeforeRestoring):
    def write(self, weights, path):
        path.write_bytes(pickle.dumps(on_host(weights)))


class SavesInAChild(SavesBeforeRestoring):
    def write(self, weights, path):
        arguments = on_host(weights), path
        child = multiprocessing.get_context("fork").Process(target=torch.save, args=arguments)
        child.start()
        child.join()


class RestoresThroughLists(InPlace):
    def restore(self, snapshot):
        weights = {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}
        super().restore({**snapshot, "model": {key: torch.tensor(weights[key]) for key in weights}})


class LoadsOneLayer(Restarted):
    def load(self, state):
        self.model.load_state_dict({"0.weight": state["model"]["0.weight"]}, strict=False)


class RollsBackInHalfPrecision(RolledBack):
    def restore(self, snapshot):
        weights = {name: tensor.half() for name, tensor in snapshot["model"].items()}
        super().restore({**snapshot, "model": weights})


# Only a comparison with a fault-free run can show the rest.


class RepeatsBatch(Restarted):
    def resume(self):
        super().resume()
        self.step = max(0, self.step - 1)


class ForgetsPlainAverage(correct.CarriesTensors):
    load = Job.load


class ForgetsRandomState(correct.WithDropout):
    load = Job.load


class CountsStatisticsTwice(InPlace):
    """Runs a forward pass, which updates the buffers, to see that the device works again."""

    make_model = correct.Normalised.make_model

    def restore(self, snapshot):
        super().restore(snapshot)
        self.loss()


if __name__ == "__main__":
    main(globals())
