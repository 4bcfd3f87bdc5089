"""How near to a chip's peak rates its kernels come, and how long the host takes to issue them.

docs/operators.md says what each figure was fitted to.
"""

from dataclasses import dataclass
from typing import Literal

from npu_async.settings.limits import MICROSECOND

# The kernels of one family are calibrated together. A transfer is a copy to or from the host.
Family = Literal["matmul", "attention", "vector", "transfer"]


@dataclass(frozen=True, slots=True)
class Rates:
    # Fitted to the kernels of two published profiles.
    cube_efficiency: float = 0.95
    memory_efficiency: float = 0.74
    least_kernel_ns: int = 3 * MICROSECOND
    least_transfer_ns: int = 30 * MICROSECOND
    # Fitted to the step times of the published runs. An op that makes up a layer, such as a matmul
    # or a fused operator, stands for the Python of its module and of its autograd function too.
    host_ns_for_an_op: int = 30 * MICROSECOND
    host_ns_for_a_layer: int = 150 * MICROSECOND


RATES = Rates()
