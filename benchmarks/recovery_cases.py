"""Broken and correct recoveries, each with the fault to give it and what `run` has to say."""

from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).with_name("programs")
KILL = ("--max-restarts=1", "--fault=kill:rank=1,step=5")
KILL_IN_REDUCE = ("--max-restarts=1", "--fault=kill:rank=0,collective=24")
# A rank that is killed in its step leaves the other free to end that step and save it, before the
# launcher ends it too. These two kill in the fifth step's reduction, so only the fourth is saved.
KILL_SECOND_IN_REDUCE = ("--max-restarts=1", "--fault=kill:rank=1,collective=28")
KILL_EXPERT_IN_REDUCE = ("--max-restarts=1", "--fault=kill:rank=1,collective=14")
WEIGHT = ("--fault=ecc:rank=1,step=4,target=param",)
GRADIENT = ("--fault=ecc:rank=1,step=4,target=grad",)
MOMENT = ("--fault=uce:rank=0,step=4,target=optimizer",)
LINK = ("--fault=link:rank=1,collective=15,seconds=0.005",)
FLIPPED_WEIGHT = ("--fault=bitflip:rank=1,step=4,target=param",)
FLIPPED_GRADIENT = ("--fault=bitflip:rank=1,collective=14,target=grad",)
COMPARE = ("--compare",)


class Case(NamedTuple):
    name: str  # of a class
    options: tuple[str, ...]
    phrase: str | None = None  # that the explanation has; None for a correct program

    @property
    def status(self):
        return 0 if self.phrase is None else 5

    def words(self, folder):
        """Return the arguments of `npu-async run` for this case."""
        program = "correct_recoveries.py" if self.phrase is None else "broken_recoveries.py"
        folder = "{tmp}" if "--compare" in self.options else folder
        return ["--nproc=2", *self.options, PROGRAMS / program, self.name, folder]


BROKEN = [
    Case("ForgetsOptimizer", KILL, "without the state of the optimizer Adam"),
    Case("ForgetsWeights", KILL, "without the weights (0.weight and 3 more)"),
    Case("ForgetsSchedule", KILL, "without the schedule of LambdaLR"),
    Case("ForgetsWhenTheRateDrops", KILL_IN_REDUCE, "without the schedule of StepLR"),
    Case("ForgetsRateSetByHand", KILL, "without the learning rate of Adam"),
    Case("ForgetsBuffers", KILL, "on ranks 0-1, the buffers of Sequential (1.running_mean"),
    Case("ForgetsAverage", KILL, "without the weights of Sequential"),
    Case("ForgetsAverageOfOneEpoch", KILL, "AveragedModel (n_averaged) went back to the start"),
    Case("ForgetsAverageByHand", KILL, "from step 3 without the weights of Sequential"),
    Case("ForgetsTargetNetwork", KILL, "from step 3 without the weights of Sequential"),
    Case("ForgetsScheduleOfOneEpoch", KILL, "from step 3 without the schedule of StepLR"),
    Case("ForgetsScaler", KILL, "on ranks 0-1, the scale of GradScaler went back to the start"),
    Case("ForgetsOneOfTwoAdams", KILL, "no. 2 of 2 (it steps 0.weight) went back to the start"),
    Case("WarmsUpAgain", KILL, "on ranks 0-1, the learning rate of Adam went back to the start"),
    Case("ForgetsOuterOptimizer", KILL, "without the state of the optimizer SGD"),
    Case("ForgetsSecondModel", KILL, "without the weights (weight and 1 more)"),
    Case("ForgetsShardedOptimizer", KILL, "without the state of the optimizer Adam"),
    Case("SavesOnlyFirstExperts", KILL_EXPERT_IN_REDUCE, "came from rank 0, which is no replica"),
    Case("ResumesFromOwnStep", KILL_SECOND_IN_REDUCE, "rank 1 from step 3, rank 0 from step 4"),
    Case("KeepsLaterOptimizerShard", WEIGHT, "came from step 4"),
    Case("RollsBackOnlyWeights", FLIPPED_GRADIENT, "exp_avg"),
    Case("RestoresOnlyTrainable", WEIGHT, "reached the final state"),
    Case("StepsWithOldGradients", GRADIENT, "-> all_reduce"),
    Case(
        "RestoresNothingByHand", ("--fault=ecc:rank=1,collective=14,target=param",), "final state"
    ),
    Case("RestoresFromDamagedCopy", WEIGHT, "to the host"),
    Case("RepairsFromDamagedReplica", WEIGHT, "ranks 0-1 ended with it"),
    Case("RestoresHalfOfFlatWeights", WEIGHT, "reached the final state"),
    Case(
        "RollsBackAllButPlainAverage",
        (*COMPARE, *FLIPPED_WEIGHT),
        "a tensor that the program keeps",
    ),
    Case("NeverNotices", FLIPPED_GRADIENT, ".grad on rank 1 -> all_reduce"),
    Case("HasNoModule", ("--fault=bitflip:rank=1,collective=3",), "reached the final state"),
    Case("SavesBeforeRestoring", WEIGHT, "reached a checkpoint"),
    Case("SavesSafetensors", WEIGHT, "reached a checkpoint"),
    Case("SavesDistributed", WEIGHT, "reached a checkpoint"),
    Case("SavesArrays", WEIGHT, "reached a checkpoint"),
    Case("SavesPickle", WEIGHT, "reached a checkpoint"),
    Case("SavesInAChild", WEIGHT, "reached a checkpoint"),
    Case("RestoresThroughLists", WEIGHT, "-> tolist"),
    Case("LoadsOneLayer", KILL, "had values that the job never had"),
    Case("RollsBackInHalfPrecision", FLIPPED_WEIGHT, "had values that the job never had"),
    Case("RepeatsBatch", (*COMPARE, *KILL), "differs from the fault-free run's"),
    Case("ForgetsPlainAverage", (*COMPARE, *KILL), "`self.averages` on ranks 0-1"),
    Case("ForgetsRandomState", (*COMPARE, *KILL), "not restored: the random state of the NPU"),
    Case("CountsStatisticsTwice", (*COMPARE, *WEIGHT), "the buffers of Sequential"),
]
CORRECT = [
    Case("Restarted", (*COMPARE, *KILL)),
    Case("InPlace", (*COMPARE, *MOMENT)),
    Case("RolledBack", FLIPPED_GRADIENT),
    Case("WithoutCheckpoints", KILL),
    Case("Unseeded", KILL),
    Case("UnevenInputs", ("--max-restarts=1", "--fault=kill:rank=1,step=6")),
    Case("LocalSteps", KILL),
    Case("OuterOptimizer", KILL),
    Case("Experts", KILL),
    Case("WithAverage", (*COMPARE, *KILL_IN_REDUCE)),
    Case("WithPlainAverage", WEIGHT),
    Case("AveragesEachEpoch", KILL),
    Case("AveragesByHand", KILL),
    Case("WithTargetNetwork", KILL),
    Case("EvaluatesACopy", KILL),
    Case("DropsRateEachEpoch", KILL),
    Case("Scaled", (*COMPARE, *KILL)),
    Case("KeepsItsScaler", FLIPPED_GRADIENT),
    Case("CarriesTensors", (*COMPARE, *KILL)),
    Case("Frozen", WEIGHT),
    Case("Normalised", KILL),
    Case("Stepwise", KILL_IN_REDUCE),
    Case("StrictSchedule", KILL),
    Case("LoadsOntoTheDevice", KILL),
    Case("ShiftedSchedule", KILL),
    Case("RateByHand", KILL_IN_REDUCE),
    Case("WarmsUpFirst", KILL),
    Case("Accumulating", KILL),
    Case("TwoModels", KILL),
    Case("WithDropout", (*COMPARE, *KILL)),
    Case("FullySharded", KILL),
    Case("ShardedOptimizer", WEIGHT),
    Case("ByHand", ("--fault=ecc:rank=1,collective=14,target=param",)),
    Case("Rebuilding", WEIGHT),
    Case("FromReplica", WEIGHT),
    Case("ThroughNumpy", WEIGHT),
    Case("DumpsToMemory", WEIGHT),
    Case("SpareModels", LINK),
    Case("FlatGradients", GRADIENT),
    Case("SkipsBadSteps", GRADIENT),
    Case("SkipsWithinTheKernel", GRADIENT),
    Case("KeepsItsLosses", FLIPPED_WEIGHT),
    Case("EndsWithItsBest", WEIGHT),
    Case("SlowData", WEIGHT),
    Case("SlowMonitor", ("--fault=hang:rank=1,collective=14",)),
]
