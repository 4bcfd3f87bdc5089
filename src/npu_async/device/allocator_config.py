"""Reads the allocator's options, from PYTORCH_NPU_ALLOC_CONF or `_set_allocator_settings`."""

import math
import re
from dataclasses import dataclass, replace

from npu_async.errors import ErrCode, Failure, Module

MIB = 1 << 20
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


@dataclass(frozen=True, slots=True)
class AllocatorConfig:
    """The options that change what the allocator does."""

    expandable: bool = False
    max_split: float = math.inf
    max_rounding: int = 20 * MIB  # by how much an oversize block may exceed the request
    large_segment: int = 20 * MIB
    divisions: tuple[tuple[float, int], ...] = ()  # below each size, of a power of two
    collects_garbage: bool = False  # no allocation's outcome depends on it
    fraction: float | None = None

    def changed_by(self, text: str) -> "AllocatorConfig":
        """Return the configuration with the options of a text such as `key:value,key:value`."""
        config = self
        for option in filter(None, re.split(r",(?![^\[]*\])", text.replace(" ", ""))):
            key, _, value = option.partition(":")
            config = _with_option(config, key, value)
        if config.expandable and (config.max_split < math.inf or config.collects_garbage):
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
    return _DEFAULT.changed_by(own or of_torch or "")


def _with_option(config: AllocatorConfig, key: str, value: str) -> AllocatorConfig:
    """Return the configuration with one option set. Some are checked, and have no effect."""
    if key in _SWITCHES:
        if value not in ("True", "False"):
            raise _refusal(f"Expected a single True/False argument for {key}")
        if key == "expandable_segments":
            return replace(config, expandable=value == "True")
        return config
    if key == "page_size":
        if value != "1g":
            raise _refusal(f"Unsupported page_size value: {value}", ErrCode.VALUE)
        return replace(config, large_segment=1024 * MIB)
    if key == "roundup_power2_divisions":
        return replace(config, divisions=_divisions(value))
    if key not in _NUMBERS:
        text = f"Unrecognized key '{key}' in NPU allocator config, "
        raise Failure(text, ErrCode.VALUE, Module.OPS, kind=ValueError)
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
        "segment_size_mb": replace(config, large_segment=nbytes),
        "garbage_collection_threshold": replace(config, collects_garbage=True),
        "per_process_memory_fraction": replace(config, fraction=number),
    }.get(key, config)


def _divisions(value: str) -> tuple[tuple[float, int], ...]:
    """Parse `roundup_power2_divisions`: a number, or a list such as [256:1,1024:4,>:8]."""
    pairs = re.findall(r"(\d{1,9}|>):(\d{1,9})", value if "[" in value else f">:{value}")
    if not pairs or any(int(count).bit_count() > 1 for _, count in pairs):
        raise _refusal("For roundups, the divisions has to be power of 2 or 0", ErrCode.VALUE)
    return tuple((math.inf if to == ">" else 2 * int(to) * MIB, int(count)) for to, count in pairs)


def _refusal(text: str, code: ErrCode = ErrCode.PARAM) -> Failure:
    return Failure(text, code, Module.OPS)


_DEFAULT = AllocatorConfig()
