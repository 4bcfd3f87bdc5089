"""Which keys each query may see, by `sparse_mode`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_async.ops.declare import need, not_emulated

PATTERN_SIZE = 2048
RIGHT_DOWN_CAUSAL, _BAND, _PREFIX, _COMPRESSED_PREFIX = 3, 4, 5, 6


def check_mode(mode: int, is_packed: bool) -> None:
    """Refuse a `sparse_mode` that the layout does not allow, or that is not emulated."""
    allowed = (0, 1, 2, 3, 4, 6, 7, 8) if is_packed else (0, 1, 2, 3, 4, 5, 6)
    need(mode in allowed, f"The sparse_mode value must be in {list(allowed)}, but got {mode}")
    if mode > _COMPRESSED_PREFIX:
        raise not_emulated(f"sparse_mode={mode}")


def check_window(mode: int, before: int, after: int) -> None:
    """Refuse token limits that leave no key, in the modes that go by them."""
    text = f"pre_tokens {before} and next_tokens {after} leave no valid data block"
    need(mode not in (0, _BAND) or before + after >= 0, text)


def is_whole(mode: int) -> bool:
    """Return whether the mask has a value for each score, and is not a pattern of fixed size."""
    return mode in (0, 1, _PREFIX)


def check_mask(mask: Tensor, mode: int, prefix: Sequence[int] | None, shape: Sequence[int]) -> None:
    """Refuse a mask that does not fit the mode, for scores of this shape."""
    batch, heads, rows, columns = shape
    need(mask.dtype in (torch.bool, torch.uint8), "atten_mask should be bool or uint8")
    if is_whole(mode):
        fits = mask.shape[:-2] in ((), (1, 1), (batch, 1), (batch, heads))
        text = f"atten_mask has the shape {list(mask.shape)}, for scores of {list(shape)}"
        need(fits and mask.shape[-2:] == (rows, columns), text)
        return
    has_prefix = mode == _COMPRESSED_PREFIX
    pattern = [PATTERN_SIZE * 3 // 2 if has_prefix else PATTERN_SIZE, PATTERN_SIZE]
    text = f"sparse_mode={mode} needs an atten_mask of {pattern}, not {list(mask.shape)}"
    need(list(mask.shape) == pattern, text)
    need(not has_prefix or len(prefix or ()) == batch, "prefix needs a length for each sequence")


def excluded(
    mask: Tensor, mode: int, window: Sequence[int], prefix: Sequence[int] | None, shape: torch.Size
) -> Tensor:
    """Return a mask that is true where a score of this shape is left out."""
    rows, columns = shape[2:]
    row, column = (torch.arange(count, device=mask.device) for count in (rows, columns))
    ahead = column - row[:, None] - (columns - rows if mode > 2 else 0)
    before, after = window
    if is_whole(mode):
        return mask.bool() if mode else mask.bool() | (ahead < -before) | (ahead > after)
    # The mask's own diagonals give the pattern, so that an inverted one gives wrong values.
    diagonals = torch.cat([mask[1:PATTERN_SIZE, 0].flip(0), mask[0]]).bool()
    last = PATTERN_SIZE - 1
    distances = (ahead - after, -before - ahead) if mode == _BAND else (ahead,)
    found = torch.stack(
        [diagonals[distance.clamp(-last, last) + last] for distance in distances]
    ).any(0)
    if mode != _COMPRESSED_PREFIX:
        return found
    return found & (column >= column.new_tensor(prefix).view(-1, 1, 1, 1))
