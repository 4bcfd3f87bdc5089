"""What follows from a plan's step for the whole job: its throughput and how often to checkpoint."""

from dataclasses import dataclass

from npu_async.analysis.plan.answer import Answer
from npu_async.analysis.plan.checkpoints import Advice, Ranged, advise
from npu_async.analysis.plan.whole_job import GlobalBatch, checkpoint_size, global_batch, members_of
from npu_async.events.training import longest_hang_timeout
from npu_async.settings.failures import ClusterFigures
from npu_async.settings.limits import SECOND
from npu_async.timing.prediction import NoPrediction, Prediction


@dataclass(frozen=True)
class Outlook:
    devices: int
    batch: GlobalBatch
    step: Ranged | None  # seconds
    advice: Advice | None

    def per_second(self, count: int | None) -> Ranged | None:
        """Return the rate of something that each step has so many of."""
        if count is None or self.step is None:
            return None
        return Ranged(count / self.step.value, count / self.step.high, count / self.step.low)


def outlook_of(
    answer: Answer, prediction: Prediction | NoPrediction, given: ClusterFigures
) -> Outlook:
    fold = answer.settings.fold
    devices = len(answer.ranks) if fold is None else fold.world_size
    trainings = {rank.rank: rank.report.training for rank in answer.ranks}
    members = members_of(trainings, fold)
    batch = global_batch(members)
    if isinstance(prediction, NoPrediction):
        return Outlook(devices, batch, None, None)
    step = Ranged(prediction.step.seconds, *prediction.seconds_range)
    timeouts = [training.hang_timeout_ns for training in trainings.values() if training]
    longest = longest_hang_timeout(timeouts)
    hang_timeout = None if longest is None else longest / SECOND
    advice = advise(step, devices, checkpoint_size(members), hang_timeout, given)
    return Outlook(devices, batch, step, advice)
