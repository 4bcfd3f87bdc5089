"""What a job of real processes is asked to be. Checking it needs no torch."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from npu_async.errors import InputError
from npu_async.events.base import RunSettings
from npu_async.events.checks import known_checks
from npu_async.events.ranks import ranks_in
from npu_async.faults.fault import Fault
from npu_async.faults.plan import FaultPlan, arming
from npu_async.settings.chips import find_chip
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT
from npu_async.settings.fold import Fold
from npu_async.settings.limits import MAX_DEVICES, MAX_RANKS, SECOND, check_seed, seconds_to_ns
from npu_async.settings.rates import Calibrated
from npu_async.settings.real_time import DEFAULT_SKIP_AFTER as DEFAULT_SKIP_AFTER
from npu_async.settings.real_time import LIMITS, RealTimeLimits
from npu_async.settings.variables.reading import check_input, emulated_variables
from npu_async.settings.variables.row import Reader

_LEAST_SCALE_OF_STANDSTILL = 0.4  # It has to outlast the other limits that hold a rank.


@dataclass(frozen=True)
class JobSpec:
    """Holds a job's checked settings, faults and log."""

    settings: RunSettings
    seed: int
    faults: Sequence[Fault]
    log: Path | None
    skip_after: float | None  # None is never
    unchecked: tuple[str, ...] = ()
    real_ranks: str | None = None  # those that the user wants run if the job is folded
    is_compared: bool = False  # with another run, in which other ranks might be real

    def first_fold(self, nodes: int, per_node: int) -> Fold:
        """Return the fold with which a job of so many ranks starts."""
        world_size = Fold(nodes, per_node).checked().world_size
        _check_faults(self.faults, world_size)
        named = {rank for fault in self.faults for rank in (fault.rank, fault.peer)}
        faulty = tuple(sorted(rank for rank in named if rank is not None))
        chains = () if self.real_ranks is None else ranks_in(self.real_ranks, world_size)
        return Fold(nodes, per_node, faulty, chains).checked()

    def folded(self, fold: Fold) -> "JobSpec":
        """Return the spec of the same job with this fold."""
        settings = msgspec.structs.replace(self.settings, ranks=fold.world_size, fold=fold)
        return replace(self, settings=settings)

    def calibrated(self, calibration: tuple[Calibrated, ...]) -> "JobSpec":
        """Return the spec of the same job, whose ops take the times that a profile gives."""
        return replace(
            self, settings=msgspec.structs.replace(self.settings, calibration=calibration)
        )

    @property
    def limits(self) -> RealTimeLimits:
        """Return the job's limits. Those for native code grow and shrink with `skip_after`."""
        scale = (self.skip_after or 0) / DEFAULT_SKIP_AFTER
        return msgspec.structs.replace(
            LIMITS,
            skip_after=self.skip_after,
            native_poll=LIMITS.native_poll * scale,
            native_timer=LIMITS.native_timer * scale,
            standstill=LIMITS.standstill * max(scale or 1, _LEAST_SCALE_OF_STANDSTILL),
        )


def job_spec(
    *,
    ranks: int | None,
    devices: int,
    chip: str,
    seed: int,
    faults: Sequence[Fault],
    log: Path | None,
    skip_after: float | None,
    check_races: bool = False,
    unchecked: Iterable[str] = (),
    shapes_only: bool = False,
    expert_skew: float = 1.0,
    is_a_plan: bool = False,
    nodes: int | None = None,
    real_ranks: str | None = None,
) -> JobSpec:
    """Check a job's options and return its spec. `ranks` is None if the program starts its own.

    With `nodes` the job is folded, and has `ranks` on each node.
    """
    if type(devices) is not int or not 1 <= devices <= MAX_DEVICES:
        raise InputError(f"devices must be a whole number from 1 to {MAX_DEVICES}, not {devices!r}")
    check_seed(seed)
    if skip_after is not None:
        seconds_to_ns("--skip-after", skip_after)
    if not 1 <= expert_skew < math.inf:
        raise InputError(f"--expert-skew must be a number from 1 up, not {expert_skew:g}")
    if expert_skew != 1 and not shapes_only:
        raise InputError("--expert-skew needs --shapes-only, since real values choose the experts")
    if (nodes or real_ranks) and not shapes_only:
        raise InputError("--nnodes and --real-ranks need --shapes-only, as most ranks are played")
    if nodes and not ranks:
        raise InputError("--nnodes needs --nproc; a launch script's own --nnodes is read from it")
    if real_ranks is not None:
        ranks_in(real_ranks, MAX_RANKS)
    # A role may be that of processes which the ranks start, and of which there may be more.
    _check_faults(
        [fault for fault in faults if fault.role is None], (ranks or MAX_RANKS) * (nodes or 1)
    )
    _check_faults(faults, MAX_RANKS)
    env = emulated_variables(os.environ)
    check_input(env, Reader.EMULATOR)
    name, timeout = find_chip(chip).name, DEFAULT_GROUP_TIMEOUT * SECOND
    settings = RunSettings(
        ranks or 0,
        name,
        timeout,
        "paced",
        env,
        devices=devices,
        check_races=check_races,
        shapes_only=shapes_only,
        expert_skew=expert_skew,
        is_a_plan=is_a_plan,
    )
    spec = JobSpec(settings, seed, faults, log, skip_after, known_checks(unchecked), real_ranks)
    return spec.folded(spec.first_fold(nodes, ranks)) if nodes and ranks else spec


def _check_faults(faults: Sequence[Fault], ranks: int) -> None:
    trial = FaultPlan(ranks)
    for fault in faults:
        trial.arm(arming(fault))
