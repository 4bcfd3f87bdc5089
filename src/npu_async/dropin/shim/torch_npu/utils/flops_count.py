"""Counts the floating-point operations of matmuls and convolutions."""

import functools
import re

import torch
from torch.utils.flop_counter import FlopCounterMode

from npu_async.dropin.notes import note
from npu_async.ops.kernel import NAMESPACE

_MULTIPLYING = re.compile("attention|matmul|gmm")  # in the name of a fused operator's kernel


def _left_out(name: str, *_shapes: object, **_options: object) -> int:
    note(f"FlopsCounter leaves out {name} here, so it may count less than on hardware")
    return 0


class _FlopsCounter:
    """Counts between `start` and `stop` with torch's counter, and can leave pauses out."""

    def __init__(self) -> None:
        self._mode: FlopCounterMode | None = None
        self._paused_at: int | None = None
        self._left_out = 0

    def start(self) -> None:
        if self._mode is None:
            kernels = getattr(torch.ops, NAMESPACE)
            fused = {
                getattr(kernels, name): functools.partial(_left_out, name)
                for name in filter(_MULTIPLYING.search, list(kernels))
            }
            self._mode = FlopCounterMode(display=False, custom_mapping=fused).__enter__()

    def stop(self) -> None:
        if self._mode is not None:
            self._mode.__exit__(None, None, None)
        self._mode, self._paused_at, self._left_out = None, None, 0

    def pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = self._total()

    def resume(self) -> None:
        recorded, total = self.get_flops()
        self._paused_at, self._left_out = None, total - recorded

    def get_flops(self) -> list[int]:
        """Return the count without the pauses, and the count with them."""
        total = self._total()
        return [(total if self._paused_at is None else self._paused_at) - self._left_out, total]

    def _total(self) -> int:
        return 0 if self._mode is None else int(self._mode.get_total_flops())


FlopsCounter = _FlopsCounter
