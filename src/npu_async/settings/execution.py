"""How HCCL runs a communicator's calls: where, with what limit on waits, and whether again."""

import contextlib
from dataclasses import dataclass, replace

from npu_async.settings.limits import SECOND
from npu_async.settings.variables import parsers

AIV_LIMIT = 1091 * SECOND
_AIV_CALLS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "barrier")
_STEP_ON_310P = 68 * SECOND
_MODES = {1: "HOST", 2: "AI_CPU", 3: "AIV"}  # by the number in `hccl_config`


@dataclass(frozen=True, slots=True)
class Execution:
    """Holds the settings that a group's `hccl_config` can change. Times are in nanoseconds."""

    timeout: int  # 0 is never
    mode: str | None  # None is the chip's default
    retry_levels: tuple[str, ...]
    retry_wait: int

    def configured(
        self, seconds: int | None, mode: int | None, retry: str | None, retry_params: str | None
    ) -> "Execution":
        """Return it with what a group has been given. What HCCL does with a bad text is unknown."""
        changed = replace(
            self,
            timeout=self.timeout if seconds is None else seconds * SECOND,
            mode=_MODES.get(mode or 0, self.mode),
        )
        with contextlib.suppress(ValueError):
            if retry:
                changed = replace(changed, retry_levels=parsers.retry_levels(retry))
        with contextlib.suppress(ValueError):
            if retry_params:
                changed = replace(changed, retry_wait=parsers.retry_wait(retry_params))
        return changed

    def runs_on_vector_cores(self, call_name: str) -> bool:
        return self.mode == "AIV" and call_name.startswith(_AIV_CALLS)

    @property
    def vector_timeout(self) -> int:
        return min(self.timeout or AIV_LIMIT, AIV_LIMIT)

    def peer_timeout(self, chip_family: str, call_name: str) -> int | None:
        """Return how long such a call waits for its peers, or None if it waits for ever."""
        if chip_family == "310P" and self.timeout:
            return max(1, self.timeout // _STEP_ON_310P) * _STEP_ON_310P
        if self.runs_on_vector_cores(call_name):
            return self.vector_timeout
        return self.timeout // SECOND * SECOND or None
