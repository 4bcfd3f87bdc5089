"""The extension module that csrc/module.cpp binds. A test compares this stub with the built one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Generator, Tensor, UntypedStorage
from torch._C import _distributed_c10d
from torch.distributed import Work

from npu_async.checks.order import Clock, Lane
from npu_async.dropin.native.hooks import (
    BeforeOp,
    CoreHooks,
    HintHooks,
    RuleHooks,
    ShapeHooks,
    StateHooks,
)
from npu_async.dropin.native.values import (
    Allowance,
    BlockDescriptor,
    BlockPlace,
    BlockRounding,
    Harvest,
    SizeLimits,
)

# Starting and stopping

def install(state: StateHooks, hints: HintHooks, rules: RuleHooks, /) -> None:
    """Register the device with torch, and bind the hooks that work before the core starts."""

def connect(hooks: CoreHooks, /) -> None:
    """Bind the hooks of a core that has started."""

def disown() -> None:
    """Make every use of the device reach Python, which refuses it in a forked child."""

def hook_signatures() -> dict[str, dict[str, str]]:
    """Return the C++ signature of each hook, by its object and its method."""

def mute_this_thread() -> None:
    """Drop what this thread writes to C++'s standard output from now on."""

# Operators

class Deferred:
    """Runs a queued op without the GIL, and returns the CPU's error if an index is bad."""

    def __call__(self) -> str | None: ...

def register_launch(name: str, /) -> None:
    """Give an op the kernel that applies the op table and launches it."""

def register_steps(name: str, /) -> None:
    """Give a composite op the kernel that applies the op table and then runs its steps."""

def register_view(name: str, /) -> None: ...
def forget_rulings() -> None:
    """Make each op ask for its ruling again."""

def set_reports_syncs(reports: bool, /) -> None: ...
def set_saturates(is_on: bool, /) -> None:
    """Say whether the hooks of saturation mode are to see each op as it runs."""

def cached_cast(dtype: torch.dtype, tensor: Tensor, /) -> Tensor:
    """Cast a tensor as autocast does, which keeps the casts of weights."""

# Running by shapes. The tensors are the host's, and a `Values` crosses as its number.

def run_by_shapes(hooks: ShapeHooks, limits: SizeLimits, /) -> None:
    """Switch to the executor that computes only small tensors. It cannot be undone."""

def time_as_one_kernel(name: str, /) -> None:
    """Have an op that runs as other ops take the time of one kernel, in the place of theirs."""

def register_on_host(name: str, /) -> None:
    """Have an op go by shapes on CPU tensors too."""

def is_large(nbytes: int, dtype: torch.dtype, /) -> bool: ...
def is_large_tensor(tensor: Tensor, is_from_integers: bool, /) -> bool: ...
def is_from_integers(tensor: Tensor, /) -> bool:
    """Return whether its floats were made from integers alone, and so have their limit."""

def values_of(tensor: Tensor, /) -> int: ...
def stands_for_zero(tensor: Tensor, /) -> bool:
    """Return whether the tensor is absent, and its elements stand for zero and not for one."""

def note_written(tensor: Tensor, values: int, is_from_integers: bool, /) -> None: ...
def make_unknown(tensor: Tensor, is_zero: bool, /) -> None:
    """Overwrite the tensor with unknown values, which stand for zero or for one."""

def tensor_of_bytes(storage: UntypedStorage, /) -> Tensor:
    """Return a host tensor over all the bytes of a storage of the host or of a device."""

def add_to_computing_depth(change: int, /) -> None:
    """Enter or leave a stretch in which this thread's ops on the host are all computed."""

def is_computing() -> bool: ...
def is_program_reading(tensor: Tensor, /) -> bool:
    """Return whether it is an ordinary tensor, and this thread is not at the emulator's work."""

# The gate

def open_gate(streams: Sequence[Lane], ops: int, /) -> None:
    """Let so many ops in all run on these streams without a call into Python."""

def harvest() -> Harvest:
    """Close the gate, and return what has happened since the last harvest."""

def set_check_views(check: bool, /) -> None:
    """Set whether an op that launches nothing has to ask whether its block is safe."""

# Devices

def set_device_count(count: int, /) -> None: ...
def current_device() -> int: ...
def current_stream(device: int, /) -> int: ...
def note_chosen_device(device: int, /) -> None: ...
def default_generator(device: int, /) -> Generator: ...
def new_handle() -> int:
    """Return a new number for an op, an event, a work or a group."""

# Blocks

def set_block_rounding(rounding: BlockRounding, /) -> None: ...
def set_allowance(device: int, allowance: Allowance, /) -> None:
    """Say what may be allocated without asking, counted from the last harvest."""

def trace_blocks_from(nbytes: int, /) -> None:
    """Have `note_block` called for each new block of at least this size."""

def block_of(tensor: Tensor, /) -> int | None:
    """Return None off the device, and 0 if the tensor has no block of its own."""

def block_of_storage(storage: UntypedStorage, /) -> int | None: ...
def place_of(storage: UntypedStorage, /) -> BlockPlace: ...
def lender_of(storage: UntypedStorage, /) -> UntypedStorage | None:
    """Return the storage that this one was made a part of, if it was."""

def block_bytes(block: int, /) -> UntypedStorage | None:
    """Return the CPU storage that holds a block's bytes, unless the block has been freed."""

def bytes_of(storage: UntypedStorage, /) -> UntypedStorage:
    """Return the CPU storage that holds a device storage's bytes."""

def live_spans() -> list[tuple[int, int]]:
    """Return the address and the size of each live block's bytes."""

def on_host(tensor: Tensor, /) -> Tensor:
    """Return a CPU tensor over the bytes of a device tensor."""

def in_owner(on_host: Tensor, /) -> Tensor:
    """Return the same view over the lender's bytes, if the tensor's are lent."""

def point_into(storage: UntypedStorage, lender: UntypedStorage, offset: int, /) -> None:
    """Make the storage a part of the lender's, from `offset` bytes on."""

def is_lent_or_borrowed(storage: UntypedStorage, /) -> bool: ...
def storage_use_count(cdata: int, /) -> int: ...

# Formats

def allow_internal_formats(allowed: bool, /) -> None: ...
def internal_format_of(tensor: Tensor, /) -> int | None: ...
def describe_storage(storage: UntypedStorage, /) -> BlockDescriptor | None: ...
def relabel(storage: UntypedStorage, descriptor: BlockDescriptor, /) -> None: ...
def new_storage(
    device: int, descriptor: BlockDescriptor, nbytes: int, padding: int, /
) -> UntypedStorage: ...

# Host memory

class Download:
    """Implements `device.downloads.Download`."""

    def deliver(self) -> None: ...
    def has_arrived(self) -> bool: ...
    def storage(self) -> int: ...
    def address(self) -> int: ...
    def is_unread(self) -> bool: ...

def pin(address: int, nbytes: int, /) -> None: ...
def unpin(address: int, /) -> None: ...
def pinned_counts() -> dict[str, dict[str, int]]: ...
def empty_pinned_cache() -> None: ...
def reset_pinned_peaks() -> None: ...
def reset_pinned_totals() -> None: ...

# Memory that processes share

def memfd_create(name: str, /) -> int: ...
def map_bytes(file: int, offset: int, nbytes: int, /) -> UntypedStorage: ...
def load_word(address: int, /) -> int: ...
def replace_word(address: int, expected: int, desired: int, /) -> bool:
    """Change a word of 64 bits if it has the expected value, in one step. Return whether it had."""

def wake_futex(address: int, /) -> None: ...
def await_futex(address: int, nanoseconds: int, /) -> None: ...
def on_collection(phase: object, info: object, /) -> None: ...
def spare_thread_of_finalizers() -> None:
    """Have `on_collection` put off what the collector would free on the calling thread."""

def discard_when_unmapped(mapped: UntypedStorage, /) -> None:
    """Have the file's pages given back once nothing in this process uses the mapping."""

def move_to_file(storage: UntypedStorage, file: int, offset: int, /) -> UntypedStorage:
    """Move a device storage's bytes into the file, and return their mapping."""

def open_shared(
    file: int, offset: int, nbytes: int, counter_offset: int, device: int, /
) -> UntypedStorage:
    """Map another process's block. Its counter is decreased when the mapping ends."""

# Races

def next_tick() -> int: ...
def set_clock(lane: Lane, clock: Mapping[Lane, int], /) -> None: ...
def advance_host(clock: Mapping[Lane, int], /) -> Clock:
    """Let the host wait for that clock, and return all that the host has waited for."""

def place_work(work: int, lane: Lane, clock: Mapping[Lane, int], /) -> None:
    """Give a work its place in the order, which `note_work` then needs."""

def note_work(
    work: int, name: str, source: str | None, reads: Sequence[Tensor], writes: Sequence[Tensor], /
) -> None:
    """Check what a work reads and writes for races."""

def note_host_read(name: str, tensor: Tensor, /) -> None:
    """Check a read that the host makes without an op."""

def blame_changed_uploads(writer: str | None, max_bytes: int, /) -> bool:
    """Report the uploads whose buffers have changed, and return whether any is still unchanged."""

def find_lines_of(ops: int, /) -> None:
    """Note the program's line for the next so many ops, which costs each a call into Python."""

def start_logging_accesses() -> None: ...

# Graphs and private pools

class Task:
    """An op that a graph has captured."""

    def replay(self, graph: int, stream: int, is_undefined: bool, /) -> None:
        """Issue it on the stream. With `is_undefined`, its float results are NaN."""

    def update_to(self, other: Task, /) -> None:
        """Make it run as the other from now on, even in a replay that has been issued."""

class Capture:
    """Counts a graph's random draws."""

    def __init__(self) -> None: ...

class WeakTensor:
    """Refers to a tensor without keeping its block allocated."""

    def __init__(self, tensor: Tensor, /) -> None: ...
    def get(self) -> Tensor | None: ...

def set_records_tasks(records: bool, /) -> None:
    """Set whether each op has to ask `GraphHooks` if its stream takes it as a task."""

def draw_for_replay(capture: Capture, /) -> None:
    """Give a graph's random ops their next seeds, and advance its generators."""

def watch_frees(blocks: Sequence[int] | None, /) -> None:
    """Have `GraphHooks` told when these blocks are freed, or with None of no more blocks."""

def weak_alias(tensor: Tensor, /) -> Tensor:
    """Return a tensor over the same bytes that does not keep their block allocated."""

def drop_handle(handle: int, /) -> None:
    """Have the next harvest say that the program has dropped what this handle stands for."""

def zeroed_bytes(nbytes: int, /) -> UntypedStorage: ...
def bytes_at(address: int, nbytes: int, /) -> UntypedStorage: ...

class Segment:
    """The bytes of a private pool's segment."""

    def __init__(self, data: UntypedStorage, /) -> None: ...
    def address(self) -> int: ...
    def slice(self, offset: int, nbytes: int, is_captured: bool, /) -> UntypedStorage:
        """Return a block's bytes. Races on those of a capture are found by their address."""

    def discard_pages(self) -> None: ...

# Damage

def connect_damage(before_op: BeforeOp, /) -> None: ...
def follow_damage(follows: bool, /) -> None:
    """Set whether each op is shown to the function that `connect_damage` was given."""

# Process groups

class Backend(_distributed_c10d.Backend):
    """Forwards c10d's calls to `GroupHooks`."""

    def __init__(self, rank: int, size: int, /) -> None: ...
    @property
    def _handle(self) -> int: ...
    def _wrap_work(self, work: int, outputs: Sequence[Tensor], /) -> Work: ...

def watch_collective(name: str, /) -> None:
    """Have this c10d op tell `HintHooks` when its group has no backend for the tensors."""
