"""Counts the floating-point operations of matmuls and convolutions."""

from torch.utils.flop_counter import FlopCounterMode


class _FlopsCounter:
    """Counts between `start` and `stop` with torch's counter, and can leave pauses out."""

    def __init__(self) -> None:
        self._mode: FlopCounterMode | None = None
        self._paused_at: int | None = None
        self._left_out = 0

    def start(self) -> None:
        if self._mode is None:
            self._mode = FlopCounterMode(display=False).__enter__()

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
