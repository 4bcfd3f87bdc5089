"""Chip profiles: the numbers that differ between Atlas A2, A3 and 300I devices."""

from dataclasses import dataclass

from npu_async.errors import InputError

DEFAULT_CHIP = "Ascend910B3"
_MIB = 1 << 20
_TIB = 1 << 40
# In half precision. Those of A2 and A3 are from Ascend's msmodeling, which names grades and not
# models, so an A3 model's grade is inferred. The 310P's is from its data sheet.
_PEAK_FLOPS = {"Ascend910B3": 295e12, "Ascend310P3": 70e12} | dict.fromkeys(
    ("Ascend910B4", "Ascend910B4-1", "Ascend910_9372", "Ascend910_9362", "Ascend910_9363"), 246e12
)
_MEMORY_BYTES_PER_SECOND = {"Ascend910B4": 0.8 * _TIB, "Ascend310P3": 204e9}


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    family: str
    soc_version: int
    total_memory: int
    devices_per_server: int
    hccs_bytes_per_second: float  # each way: of a link between two A2s, or of an A3 die's port
    cube_cores: int
    roce_bytes_per_second: float = 22.6e9
    die_bytes_per_second: float = 157e9  # between the two dies of an A3 card; not measured
    l2_cache: int = 192 * _MIB

    @property
    def vector_cores(self) -> int:
        return self.cube_cores if self.family == "310P" else 2 * self.cube_cores

    @property
    def peak_flops(self) -> float:
        return _PEAK_FLOPS.get(self.name, 354e12)

    @property
    def memory_bytes_per_second(self) -> float:
        return _MEMORY_BYTES_PER_SECOND.get(self.name, 1.6 * _TIB)

    @property
    def host_bytes_per_second(self) -> float:
        """Of a copy to or from the host. Fitted to two runs in which all ranks swap at once."""
        return 12.5e9


def _a2(name: str, soc_version: int, mebibytes: int = 62_432) -> Chip:
    """Return the profile of an Atlas A2 chip."""
    return Chip(
        name,
        "A2",
        soc_version,
        total_memory=mebibytes * _MIB,
        devices_per_server=8,
        hccs_bytes_per_second=19e9,
        cube_cores=24 if soc_version < 223 else 20,
    )


def _a3(model: int, soc_version: int) -> Chip:
    """Return the profile of an Atlas A3 chip."""
    return Chip(
        f"Ascend910_{model}",
        "A3",
        soc_version,
        total_memory=62_740 * _MIB,
        devices_per_server=16,
        hccs_bytes_per_second=106e9,
        cube_cores=20 if model in (9372, 9362, 9363) else 24,
    )


CHIPS = {
    chip.name: chip
    for chip in (
        _a2("Ascend910B1", 220),
        _a2("Ascend910B2", 221),
        _a2("Ascend910B2C", 222),
        _a2("Ascend910B3", 223),
        _a2("Ascend910B4", 224, 30_208),
        _a2("Ascend910B4-1", 225),
        Chip("Ascend310P3", "310P", 202, 44_280 * _MIB, 8, 25e9, 8, l2_cache=16 * _MIB),
        *map(_a3, (9391, 9392, 9381, 9382, 9372, 9362, 9363), range(250, 257)),
    )
}
_FAMILY_DEFAULTS = {"A2": DEFAULT_CHIP, "A3": "Ascend910_9382", "310P": "Ascend310P3"}


def find_chip(name: str) -> Chip:
    """Return a chip's profile, by its own name or by its family's."""
    try:
        return CHIPS[_FAMILY_DEFAULTS.get(name, name)]
    except KeyError:
        known = ", ".join([*_FAMILY_DEFAULTS, *CHIPS])
        raise InputError(f"unknown chip {name!r}; choose from {known}") from None
