"""What failures and restarts cost on a cluster, where no run of the emulator can tell.

Each figure is from the source above it, or is marked as an assumption. None was measured here.
"""

from dataclasses import dataclass

from npu_async.errors import InputError
from npu_async.settings.limits import seconds_to_ns

# MindCluster's guide (Ascend/mind-cluster 22bb3d98), for a 3B model on 8 devices.
GUIDE = "MindCluster's guide"
GUIDE_DEVICES = 8
DETECT_SECONDS = 5.0  # an upper bound, for a fault that is reported, unlike a hang
HANDLE_SECONDS = 30.0  # an upper bound, from the detection until the job can be started again
RESTART_SECONDS = 70.0
WRITE_BYTES_PER_SECOND = 2.7e9  # of the whole job's storage
READ_BYTES_PER_SECOND = 4.8e9

# Llama 3's 419 stops in 54 days on 16,384 GPUs, from reports of its paper. No rate was found for
# a cluster of Ascend devices.
FAILURES_PER_1000_DEVICE_DAYS = 0.47

# These are assumptions, with no source.
FAILURE_RATE_FACTOR = 2.0  # A cluster's true rate may be so many times higher or lower.
STORAGE_FACTOR = 2.0  # So may its storage's speed, which may also grow with the devices.
SHARE_OF_HANGS = 0.1  # of all failures; only a timeout finds these
SHARE_REPAIRED_IN_PLACE = 0.5  # of all failures, in a job that recovers from a replica

GIGABYTE = 1e9
_LEAST, _MOST = 1e-6, 1e9  # of a rate or a size, in the unit of its option


@dataclass(frozen=True)
class ClusterFigures:
    """What the user has said of their cluster, in the units of `plan`'s options, or else None."""

    failure_rate: float | None = None  # in 1,000 device-days
    storage_bandwidth: float | None = None  # GB/s
    restart_seconds: float | None = None
    checkpoint_size: float | None = None  # GB

    def __post_init__(self) -> None:
        _check_amount("--failure-rate", self.failure_rate, "failures in 1,000 device-days")
        _check_amount("--storage-bandwidth", self.storage_bandwidth, "GB/s")
        _check_amount("--checkpoint-size", self.checkpoint_size, "GB")
        if self.restart_seconds is not None:
            seconds_to_ns("--restart-seconds", self.restart_seconds)

    @property
    def failures_per_1000_device_days(self) -> float:
        return self.failure_rate or FAILURES_PER_1000_DEVICE_DAYS

    @property
    def write_bytes_per_second(self) -> float:
        given = self.storage_bandwidth
        return WRITE_BYTES_PER_SECOND if given is None else given * GIGABYTE

    @property
    def read_bytes_per_second(self) -> float:
        given = self.storage_bandwidth
        return READ_BYTES_PER_SECOND if given is None else given * GIGABYTE

    def storage_factors(self, devices: int) -> tuple[float, float]:
        """Return the least and the most by which the storage's speeds may have to be multiplied."""
        if self.storage_bandwidth is not None:
            return 1.0, 1.0
        return 1 / STORAGE_FACTOR, max(STORAGE_FACTOR, devices / GUIDE_DEVICES)

    @property
    def seconds_until_load(self) -> float:
        """The time from a failure's detection until the job begins to load its checkpoint."""
        given = self.restart_seconds
        return HANDLE_SECONDS + RESTART_SECONDS if given is None else given


def _check_amount(option: str, value: float | None, unit: str) -> None:
    if value is not None and not _LEAST <= value <= _MOST:
        raise InputError(f"{option} must be {_LEAST:f} to {_MOST:,.0f} {unit}, not {value:g}")
