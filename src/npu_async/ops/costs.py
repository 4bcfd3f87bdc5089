"""What a call asks of the device and of the host, by the shapes and dtypes of its tensors.

Figures marked as fitted follow two published profiles. docs/operators.md has the sources.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from npu_async.settings.rates import Family

# Fitted: finding what one index names takes as long as moving so many bytes.
_BYTES_OF_A_LOOKUP = 4096
_LEAST_READ = 32  # bytes, which the vector cores move even for one element
_WAYS_OF_A_MERGE = 4
# Assumed: a kernel for lists takes so many tensors at a time.
_TENSORS_OF_A_KERNEL = 48
# Assumed: the host computes so many times more slowly than it copies from the device.
_SLOWDOWN_ON_THE_CPU = 4


class FusedCollective(NamedTuple):
    """A collective that hardware runs within a kernel, beside that kernel's own work."""

    kind: str  # as hccl/cost.py names it
    ranks: int
    nbytes: int  # of the whole buffer


class Cost(NamedTuple):
    """The work of one call, which a chip's rates turn into time."""

    family: Family = "vector"
    flops: float = 0  # of the cube cores, as if in half precision
    nbytes: float = 0  # that move to and from the device's memory while the cube cores wait
    host_bytes: float = 0  # that move between the host and the device
    kernels: int = 1
    issues: int = 1  # how many ops the host makes of it
    listed: int = 0  # how many tensors it takes in lists, each of which the host has to describe
    waits: bool = False  # the host waits for it on hardware, even if it does not here
    beside: FusedCollective | None = None


class CostCall(NamedTuple):
    """A call whose cost is asked for. The device's tensors are meta tensors."""

    arguments: Mapping[str, Any]
    read: list[Tensor]  # those on the device
    written: list[Tensor]  # with its new results
    copied: int = 0  # the bytes of the contiguous copies and casts that it makes first
    # It is a fused operator's backward. Its arguments are then those that the forward has saved.
    is_backward: bool = False
    is_pinned: bool = False  # it is a copy that goes on while the host does


CostRule = Callable[[CostCall], Cost]


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def distinct_elements(tensor: Tensor) -> int:
    """Return how many elements it has, without those that an expansion repeats."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size if stride else min(size, 1) for size, stride in sizes)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(distinct_elements(tensor) * tensor.itemsize for tensor in tensors)


def by_bytes(call: CostCall) -> Cost:
    """For most ops, which read each argument once and write each result once."""
    moved = bytes_of(call.read) + bytes_of(call.written) + 2 * call.copied
    return Cost(nbytes=moved, kernels=2 if call.copied else 1)


def in_passes(forward: float, backward: float | None = None) -> CostRule:
    """Return the cost of a kernel that takes as long as so many passes over its tensors."""

    def cost(call: CostCall) -> Cost:
        passes = backward if call.is_backward and backward is not None else forward
        once = by_bytes(call)
        return once._replace(nbytes=once.nbytes * passes)

    return cost


# Fitted: the kernels that reduce each row and then go over it again.
NORM_PASSES, NORM_BACKWARD_PASSES = 1.3, 2.3
norm = in_passes(NORM_PASSES, NORM_BACKWARD_PASSES)
norm_backward = in_passes(NORM_BACKWARD_PASSES)
softmax = in_passes(NORM_PASSES)


def with_collective(rule: CostRule) -> CostRule:
    """Return the cost of a kernel whose argument `beside` is a `FusedCollective`, or None."""

    def cost(call: CostCall) -> Cost:
        if (beside := call.arguments["beside"]) is None:
            return rule(call)
        # The host makes one call for both, which is timed as the collective's.
        return rule(call)._replace(beside=FusedCollective(*beside), issues=0)

    return cost


def results_only(call: CostCall) -> Cost:
    """For an op that takes only the shape, the dtype or one element of its arguments."""
    return Cost(nbytes=bytes_of(call.written))


def _lookups(call: CostCall) -> int:
    """Return how many places the call's indices name."""
    names = ("index", "indices", "target")
    indices = tensors_in([call.arguments.get(name) for name in names])
    return max(map(distinct_elements, indices), default=0)


def gather(call: CostCall) -> Cost:
    """For an op that reads only the slices that its indices name, however large their source."""
    return Cost(nbytes=2 * bytes_of(call.written) + _lookups(call) * _BYTES_OF_A_LOOKUP)


def gather_elements(call: CostCall) -> Cost:
    """For an op with an index for each element, which it looks up many at a time."""
    return Cost(nbytes=2 * bytes_of(call.written) + _lookups(call) * _LEAST_READ)


def permute(call: CostCall) -> Cost:
    """For sorting tokens by expert, or back, which looks up and moves each copy of each token."""
    copies = max((*call.read, *call.written), key=lambda tensor: tensor.nbytes)
    lookups = math.prod(copies.shape[:-1])
    moved = max(by_bytes(call).nbytes, 2 * copies.nbytes)
    return Cost(nbytes=moved + lookups * _BYTES_OF_A_LOOKUP, kernels=2)


def _scattered(call: CostCall, elements: int, bytes_of_a_lookup: int) -> Cost:
    """Return the cost of updating so many elements of `self`, or of a copy of it."""
    target = call.arguments["self"]
    is_in_place = any(tensor is target for tensor in call.written)
    copied = 0 if is_in_place else 2 * target.nbytes
    updated = 3 * elements * target.itemsize
    return Cost(nbytes=copied + updated + _lookups(call) * bytes_of_a_lookup)


def scatter(call: CostCall) -> Cost:
    """For an op that updates the slices along `dim` that its index names."""
    target = call.arguments["self"]
    length = target.shape[call.arguments["dim"]] if target.dim() else 1
    elements = call.arguments["index"].numel() * target.numel() // max(length, 1)
    return _scattered(call, elements, _BYTES_OF_A_LOOKUP)


def scatter_elements(call: CostCall) -> Cost:
    return _scattered(call, call.arguments["index"].numel(), _LEAST_READ)


def index_put(call: CostCall) -> Cost:
    """With a mask, the host first waits for the places at which that is set.

    A number from the host that only replaces what one mask selects is filled in without that.
    """
    target, indices = call.arguments["self"], call.arguments["indices"]
    if any(index.itemsize == 1 for index in tensors_in(indices)):
        values = tensors_in(call.arguments["values"])
        is_from_the_device = any(tensor.is_meta for tensor in values)
        if is_from_the_device or call.arguments["accumulate"] or len(tensors_in(indices)) > 1:
            return by_bytes(call)._replace(kernels=3, issues=2, waits=True)
        return by_bytes(call)
    indexed = (
        size for size, index in zip(target.shape, indices, strict=False) if index is not None
    )
    elements = _lookups(call) * target.numel() // max(math.prod(indexed), 1)
    return _scattered(call, elements, _BYTES_OF_A_LOOKUP)


def embedding_backward(call: CostCall) -> Cost:
    """It sorts the indices, clears a table in float32, adds to that, and casts it."""
    table = call.written[0]
    in_float32 = 4 * table.numel()
    cast = in_float32 + table.nbytes if table.itemsize < 4 else 0
    added = 4 * bytes_of(call.read) + _lookups(call) * _BYTES_OF_A_LOOKUP
    return Cost(nbytes=in_float32 + cast + added, kernels=5)


def sort(call: CostCall) -> Cost:
    """Assumed: a merge sort, which passes over the values and their indices at each level."""
    values = call.arguments["self"]
    dim = call.arguments.get("dim")
    length = values.shape[dim] if dim is not None and values.dim() else values.numel()
    return in_passes(max(1, math.log(max(length, 1), _WAYS_OF_A_MERGE)))(call)


def optimizer(call: CostCall) -> Cost:
    """For a fused optimizer, which the host issues for one parameter at a time."""
    parameters = len(call.arguments["self"])
    # Each parameter takes a small op on its step's number, besides the update.
    return by_bytes(call)._replace(kernels=2 * parameters, issues=2 * parameters)


def by_list(call: CostCall) -> Cost:
    """For torch's ops on lists, which take many tensors in each kernel."""
    lists = (value for value in call.arguments.values() if isinstance(value, list))
    kernels = math.ceil(max(map(len, lists), default=1) / _TENSORS_OF_A_KERNEL)
    across = bytes_of(t for t in tensors_in(call.arguments) if not t.is_meta and t.dim())
    return Cost(
        nbytes=bytes_of(call.read) + bytes_of(call.written),
        host_bytes=across,
        kernels=kernels,
        issues=kernels,
    )


def copy(call: CostCall) -> Cost:
    """For `copy_`, which reads and writes strided tensors where they are."""
    to, source = call.arguments["self"], call.arguments["src"]
    is_a_scalar = not isinstance(source, Tensor) or (not source.is_meta and not source.dim())
    if is_a_scalar or (to.is_meta and source.is_meta):
        return Cost(nbytes=bytes_of(call.read) + bytes_of(call.written))
    on_host = source if to.is_meta else to
    # torch_npu waits for its stream after any copy whose host memory is not pinned.
    return Cost("transfer", host_bytes=on_host.nbytes, waits=not call.is_pinned)


def read_by_the_host(call: CostCall) -> Cost:
    """For an op whose result is a number on the host."""
    return Cost("transfer", nbytes=bytes_of(call.read))


def on_the_cpu(call: CostCall) -> Cost:
    """For an op with no kernel. Its tensors go to the host and back, while the device idles."""
    moved = bytes_of(call.read) + bytes_of(call.written)
    copies = len(call.read) + len(call.written)
    return Cost("transfer", host_bytes=moved * (1 + _SLOWDOWN_ON_THE_CPU), kernels=copies)
