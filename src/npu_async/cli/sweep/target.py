"""The program that a command runs, and how it is started. Reading it needs no torch."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from npu_async.dropin.environment import DEFAULT_DEVICES
from npu_async.dropin.job.spec import JobSpec, job_spec
from npu_async.errors import InputError
from npu_async.faults.fault import Fault
from npu_async.settings.chips import find_chip


def usual_devices(chip: str, shapes_only: bool) -> int:
    """Return a node's devices if the user does not say. A job at full size gets a real server's."""
    return find_chip(chip).devices_per_server if shapes_only else DEFAULT_DEVICES


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the options that every run of one program shares, whatever its faults."""

    words: tuple[str, ...]
    is_script: bool
    nproc: int | None
    devices: int
    chip: str
    max_restarts: int
    keep_survivors: bool
    skip_after: float | None
    unchecked: tuple[str, ...]
    shapes_only: bool
    expert_skew: float
    nodes: int | None = None
    real_ranks: str | None = None

    def __post_init__(self) -> None:
        if self.nproc is None and (self.max_restarts or self.keep_survivors):
            raise InputError("--max-restarts and --keep-survivors need --nproc")

    def spec(
        self,
        faults: Sequence[Fault] = (),
        log: Path | None = None,
        *,
        seed: int = 0,
        check_races: bool = False,
        has_other_nodes: bool = False,
        is_a_plan: bool = False,
    ) -> JobSpec:
        """Check the options, and return the settings of one run."""
        return job_spec(
            ranks=None if has_other_nodes else self.nproc,
            devices=self.devices,
            chip=self.chip,
            seed=seed,
            faults=faults,
            log=log,
            skip_after=self.skip_after,
            check_races=check_races,
            unchecked=self.unchecked,
            shapes_only=self.shapes_only,
            expert_skew=self.expert_skew,
            is_a_plan=is_a_plan,
            nodes=self.nodes,
            real_ranks=self.real_ranks,
        )
