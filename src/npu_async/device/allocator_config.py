"""Reads the allocator's options, from PYTORCH_NPU_ALLOC_CONF or `_set_allocator_settings`."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from npu_async.device.block_sizes import ROUNDING, round_up
from npu_async.errors import ErrCode, Failure, Module

MIB = 1 << 20
SMALL_SIZE = MIB  # the largest block that the small pool serves
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_LEAST_ALONE = 10 * MIB  # a block of this size gets a segment of its own
_HUGE_PAGE = 1 << 30
_SWITCHES = """
    expandable_segments pin_memory_expandable_segments pinned_mem_register throw_on_npumalloc_oom
    multi_stream_lazy_reclaim release_lock_on_npumalloc pinned_use_background_threads
""".split()
# These options take a number, from the first value to the second.
_NUMBERS = {
    "max_split_size_mb": (20, math.inf),
    "max_non_split_rounding_mb": (20, math.inf),
    "large_segment_size_mb": (11, math.inf),
    "segment_size_mb": (20, 512),
    "base_addr_aligned_kb": (0, 16),
    "garbage_collection_threshold": (1e-9, 1 - 1e-9),
    "per_process_memory_fraction": (0, 1),
    "pinned_reserve_segment_size_mb": (0, math.inf),
    "pinned_max_round_threshold_mb": (0, math.inf),
    "pinned_max_cached_size_mb": (0, math.inf),
}
_KEYS = {*_SWITCHES, *_NUMBERS, "page_size", "roundup_power2_divisions"}
# The other options can be given only in the environment.
_KEYS_AT_RUN_TIME = """
    expandable_segments max_split_size_mb max_non_split_rounding_mb release_lock_on_npumalloc
    throw_on_npumalloc_oom per_process_memory_fraction pinned_max_round_threshold_mb
    pinned_max_cached_size_mb
""".split()


@dataclass(frozen=True, slots=True)
class AllocatorConfig:
    """The options that change what the allocator does."""

    expandable: bool = False
    max_split: float = math.inf
    max_rounding: int = 20 * MIB  # by how much an oversize block may exceed the request
    large_segment: int = _LARGE_SEGMENT
    large_page: int = _LARGE_SEGMENT  # of an expandable segment, unless `large_segment` is set
    has_huge_pages: bool = False
    alignment: int = 16 << 10  # of a block of 2 MiB or more, with expandable segments
    divisions: tuple[tuple[float, int], ...] = ()  # below each size, of a power of two
    garbage_threshold: float = 0  # a share of what the fraction allows
    reclaims_lazily: bool = False
    expands_pinned_memory: bool = False
    fraction: float = 1

    def block_size(self, nbytes: int) -> int:
        """Return the size of the smallest block that a request can get."""
        if self.divisions:
            size = nbytes + ROUNDING.padding
            divisions = next((count for below, count in self.divisions if size < below), 0)
            if divisions > 1 and size > ROUNDING.step * divisions:
                return round_up(size, (1 << (size.bit_length() - 1)) // divisions)
        return ROUNDING.size_of(nbytes)

    def segment_size(self, block_size: int) -> int:
        """Return the size of the plain segment that is reserved for a block."""
        if block_size <= SMALL_SIZE:
            return _SMALL_SEGMENT
        if self.has_huge_pages:
            return round_up(block_size, _HUGE_PAGE)
        return self.large_segment if block_size < _LEAST_ALONE else round_up(block_size, 2 * MIB)

    def page_size(self, small: bool) -> int:
        """Return the step by which an expandable segment of the small or large pool grows."""
        if small:
            return _SMALL_SEGMENT
        if self.has_huge_pages:
            return _HUGE_PAGE
        return self.large_page if self.large_segment == _LARGE_SEGMENT else self.large_segment

    def changed_by(self, text: str, keys: Collection[str] = _KEYS_AT_RUN_TIME) -> "AllocatorConfig":
        """Return the configuration with the options of a text such as `key:value,key:value`.

        As in torch, three options go back to their defaults unless the text repeats them.
        """
        if not text:
            return self
        config = replace(self, max_split=math.inf, divisions=(), garbage_threshold=0)
        for option in filter(None, re.split(r",(?![^\[]*\])", text.replace(" ", ""))):
            key, _, value = option.partition(":")
            _check_key(key, keys)
            config = _with_option(config, key, value)
        if config.expandable and (config.max_split < math.inf or config.garbage_threshold):
            raise _refusal(
                "`max_split_size_mb` or `garbage_collection_threshold`, cannot be enabled with "
                "`expandable_segments`, please set `expandable_segments` to `False`."
            )
        return config


def read_config(own: str | None, of_torch: str | None) -> AllocatorConfig:
    """Return the configuration that torch_npu's variable gives, or else torch's."""
    if own is not None and of_torch is not None:
        text = "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF have been set, please set only"
        raise _refusal(f"{text} one of them.", ErrCode.VALUE)
    return _DEFAULT.changed_by(own or of_torch or "", _KEYS)


def _check_key(key: str, allowed: Collection[str]) -> None:
    if key not in allowed:
        text = f"Unrecognized key '{key}' in NPU allocator config, "
        if key in _KEYS:
            text = f"torch_npu.npu.memory._set_allocator_settings() unsupported setting: {key}"
        raise Failure(text, ErrCode.VALUE, Module.OPS, kind=ValueError)


def _with_option(config: AllocatorConfig, key: str, value: str) -> AllocatorConfig:
    """Return the configuration with one option set. Some are checked, and have no effect."""
    if key in _SWITCHES:
        if value not in ("True", "False"):
            raise _refusal(f"Expected a single True/False argument for {key}")
        if key == "expandable_segments":
            return replace(config, expandable=value == "True")
        if key == "multi_stream_lazy_reclaim":
            return replace(config, reclaims_lazily=value == "True")
        if key == "pin_memory_expandable_segments":
            return replace(config, expands_pinned_memory=value == "True")
        return config
    if key == "page_size":
        if value != "1g":
            raise _refusal(f"Unsupported page_size value: {value}", ErrCode.VALUE)
        return replace(config, has_huge_pages=True)
    if key == "roundup_power2_divisions":
        return replace(config, divisions=_divisions(value))
    low, high = _NUMBERS[key]
    number = float(value) if re.fullmatch(r"\d{1,15}\.?\d*", value) else -1
    if not low <= number <= high:
        text = f"CachingAllocator option {key} is invalid: it must be from {low:g} to {high:g}"
        raise _refusal(text, ErrCode.VALUE)
    nbytes = int(number) * MIB
    return {
        "max_split_size_mb": replace(config, max_split=nbytes),
        "max_non_split_rounding_mb": replace(config, max_rounding=nbytes),
        "large_segment_size_mb": replace(config, large_segment=nbytes),
        "segment_size_mb": replace(config, large_page=nbytes),
        "base_addr_aligned_kb": replace(config, alignment=int(number) << 10),
        "garbage_collection_threshold": replace(config, garbage_threshold=number),
        "per_process_memory_fraction": replace(config, fraction=number),
    }.get(key, config)


def _divisions(value: str) -> tuple[tuple[float, int], ...]:
    """Parse `roundup_power2_divisions`: a number, or a list such as [256:1,1024:4,>:8]."""
    pairs = re.findall(r"(\d{1,9}|>):(\d{1,9})", value if "[" in value else f">:{value}")
    if not pairs or any(int(count).bit_count() > 1 for _, count in pairs):
        raise _refusal("For roundups, the divisions has to be power of 2 or 0", ErrCode.VALUE)
    divisions: list[tuple[float, int]] = []
    for start, count in pairs:
        if start == ">":
            divisions.append((math.inf, int(count)))
            continue
        if divisions:  # Only the first entry also stands for the sizes below its own.
            divisions.append((int(start) * MIB, 0))
        divisions.append((2 * int(start) * MIB, int(count)))
    return tuple(divisions)


def _refusal(text: str, code: ErrCode = ErrCode.PARAM) -> Failure:
    return Failure(text, code, Module.OPS)


_DEFAULT = AllocatorConfig()
