"""Which tensors of the host or a device have values, for the emulator's own code."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from npu_async.dropin.native.load import native
from npu_async.dropin.native.values import SizeLimits
from npu_async.ops.values import Values

# Integers are token ids, routing and pickled objects, on whose values a program's course depends.
# Attention's masks are not, and each layer may keep a copy of one.
LIMITS = SizeLimits(floats=256 << 10, integers=64 << 20, mask_dimensions=4)


def values_of(holder: Tensor | UntypedStorage) -> Values:
    """Return what is known of a storage, or of the one that a tensor lies in."""
    return Values(native.values_of(_on_host(holder)))


def mark(holder: Tensor | UntypedStorage, values: Values) -> None:
    """Note what has been written with no op. A tensor's storage stays as unknown as its rest is."""
    native.note_written(_on_host(holder), values, False)


def is_large(nbytes: int, dtype: torch.dtype) -> bool:
    """Return whether a tensor of that size and dtype gets no values."""
    return native.is_large(nbytes, dtype)


def is_too_large(tensor: Tensor) -> bool:
    """Return whether no op would compute with the tensor, even if it has values."""
    return native.is_large_tensor(tensor, native.is_from_integers(_on_host(tensor)))


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Compute this thread's host ops meanwhile, whatever their size, and change no state."""
    native.add_to_computing_depth(1)
    try:
        yield
    finally:
        native.add_to_computing_depth(-1)


def _on_host(holder: Tensor | UntypedStorage) -> Tensor:
    if isinstance(holder, Tensor):
        return holder if holder.is_cpu else native.on_host(holder)
    return native.tensor_of_bytes(holder)
