"""How near to a chip's peak rates its kernels come, and how long the host takes to issue them.

docs/operators.md says what each figure was fitted to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from npu_async.settings.limits import MICROSECOND

# The kernels of one family are calibrated together. A transfer is a copy to or from the host.
Family = Literal["matmul", "grouped matmul", "attention", "vector", "transfer"]


@dataclass(frozen=True, slots=True)
class Rates:
    # Fitted to the kernels of two published profiles.
    cube_efficiency: float = 0.95
    memory_efficiency: float = 0.74
    least_kernel_ns: int = 3 * MICROSECOND
    least_transfer_ns: int = 45 * MICROSECOND
    # Fitted to the step times of the published runs. An op that makes up a layer, such as a matmul
    # or a fused operator, stands for the Python of its module and of its autograd function too.
    host_ns_for_an_op: int = 50 * MICROSECOND
    host_ns_for_a_layer: int = 150 * MICROSECOND
    # Fitted too: of a matmul and the collective fused with it, this share of the shorter is hidden.
    fused_overlap: float = 0.5
    # Assumed: the host's time for each tensor of a list, as of those that `cat` joins.
    host_ns_for_a_listed_tensor: int = 5 * MICROSECOND
    # Assumed: what one rank gets of its server's memory, for an optimizer that runs on the host.
    host_memory_bytes_per_second: float = 30e9


RATES = Rates()


class Calibrated(msgspec.Struct, frozen=True):
    """What a user's profile says of one family of kernels."""

    family: Family
    factor: float  # They took so many times as long as the chip's rates give.
    kernels: int


def factor_of(family: Family, calibration: Sequence[Calibrated]) -> float:
    """Return by what a family's times are multiplied. Grouped matmuls may go by the others."""
    factors = {calibrated.family: calibrated.factor for calibrated in calibration}
    otherwise = factors.get("matmul", 1.0) if family == "grouped matmul" else 1.0
    return factors.get(family, otherwise)


def calibration_in_words(calibration: Sequence[Calibrated]) -> str:
    parts = (
        f"{fit.family} times by {fit.factor:.2f} ({fit.kernels:,} "
        f"kernel{'s' if fit.kernels > 1 else ''})"
        for fit in calibration
    )
    return f"profile multiplies {', '.join(parts)}; the host and the links are not calibrated"
