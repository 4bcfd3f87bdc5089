"""Ascend's check for silent data corruption: it looks for spikes in the gradients."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from npu_async.checks.state.names import own_shard
from npu_async.errors import ErrCode, Failure

_LOGGER = logging.getLogger("torch_npu.silent_check")
_DECAY = 0.99
_STEPS_TO_LEARN = 10


@dataclass
class _History:
    """The running average, and the last value, of the square of a gradient's largest magnitude."""

    average: float = 0.0
    previous: float = 0.0
    steps: int = 0


def _threshold(options: dict[str, str], name: str, default: int) -> int:
    """Return an option of NPU_ASD_CONFIG, or the default if it is not a whole number."""
    text = options.get(name, "")
    return int(text) if text.isdecimal() else default


class SilentCheck:
    """Looks for spikes before each optimizer step.

    With NPU_ASD_CONFIG, or NPU_ASD_ENABLE=1, it logs them. With 2 or 3 it raises as well.
    """

    def __init__(self, level: int, config: str) -> None:
        options = dict(re.findall(r"(\w+) *: *(\w+)", config))
        self.is_on = options.get("enable") == "true" if config else level > 0
        self._raises = level > 1 and not config
        self._owes_a_note_on_checksums = options.get("with_checksum") == "true"
        self._spike = _threshold(options, "upper_thresh1", default=10**6)
        self._usual = _threshold(options, "upper_thresh2", default=100)
        self._histories: defaultdict[tuple[int, int], _History] = defaultdict(_History)

    def inspect(self, optimizer: torch.optim.Optimizer, note: Callable[[str], object]) -> None:
        """Check each gradient of an optimizer. Pass the text of any spike to `note`."""
        if self._owes_a_note_on_checksums:
            self._owes_a_note_on_checksums = False
            note("the silent check's checksums are not emulated; it only looks for spikes")
        parameters: Iterable[torch.Tensor]
        parameters = (tensor for group in optimizer.param_groups for tensor in group["params"])
        for number, parameter in enumerate(parameters):
            gradient = parameter.grad
            if gradient is None or gradient.dtype not in (torch.float32, torch.bfloat16):
                continue
            local = own_shard(gradient).detach()
            value = local.abs().max().float().square().item() if local.numel() else 0
            if value and self._is_spike(self._histories[id(optimizer), number], value):
                text = f"A grad-norm spike may happen, in parameter {number} of its optimizer"
                _LOGGER.warning("%s: abnormal value %s", text, value)
                note(f"the silent check says: {text}")
                if self._raises:
                    raise Failure(f"aclnnSilentCheck: {text}", ErrCode.ACL)

    def _is_spike(self, history: _History, value: float) -> bool:
        """Return whether a value is a spike. If it is a usual one, add it to the history."""
        previous, history.previous = history.previous, value
        is_known = history.steps >= _STEPS_TO_LEARN
        mean = history.average / (1 - _DECAY**history.steps) if is_known else math.inf
        if not math.isfinite(value) or min(value, abs(value - previous)) > self._spike * mean:
            return True
        if value <= self._usual * mean:
            history.average += (1 - _DECAY) * (value - history.average)
            history.steps += 1
        return False
