"""What the native side calls in Python, as one protocol for each object in csrc/hooks.h.

mypy holds the implementing classes to these, and a test holds these to the C++. Events, works and
groups are passed as handles, which `native.new_handle` gives out.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, UntypedStorage
from torch.distributed import ReduceOp

from npu_async.checks.order import Lane
from npu_async.device.downloads import Download
from npu_async.dropin.native.values import (
    DescribedUse,
    IssuedOp,
    OpFacts,
    OpTime,
    OpWorkspace,
    Prediction,
    Ruling,
    Signature,
    Span,
)

if TYPE_CHECKING:
    from npu_async.dropin.native.module import Capture, Task


class StateHooks(Protocol):
    """Answers for the process before the core has started."""

    def session(self, /) -> object:
        """Start the core, and pass its hooks to `native.connect`."""

    def device_count(self, /) -> int:
        """Return how many devices the process sees, without initialising the runtime."""

    def check_device(self, device: int, /) -> None:
        """Initialise the runtime, and raise if there is no such device."""

    def is_initialized(self, /) -> bool:
        """Return whether the runtime has been initialised."""


class HintHooks(Protocol):
    """Logs why a call did something that the program is unlikely to have meant."""

    def note_missing_backend(self, device_type: str, /) -> None:
        """Say that a process group has no backend for a tensor on this type of device."""

    def note_default_device(self, chosen: int, /) -> None:
        """Say that a thread allocates on device 0, although another has chosen a device."""


class RuleHooks(Protocol):
    """Applies the device's rules to a call. One that refuses the call raises."""

    def rule_on(self, op: str, overload: str, signature: Signature, /) -> Ruling:
        """Return how to run such a call."""

    def has_bad_index(self, op: str, overload: str, arguments: list[Any], /) -> bool:
        """Return whether an index among the arguments is out of its bounds."""

    def runs_on_the_cpu(self, op: str, overload: str, /) -> bool:
        """Return whether hardware too has only the CPU's kernel, and so lacks what that lacks."""

    def workspace_of(self, op: str, overload: str, arguments: list[Any], /) -> OpWorkspace:
        """Return a call's workspace. Meta tensors stand for those on the device."""

    def has_sharding_rule(self, op: str, overload: str, tensor: Tensor, /) -> bool:
        """Return whether the tensor is a DTensor that has a rule for the op as a whole."""

    def report_sync(self, /) -> None: ...
    def check_rng_state(self, nbytes: int, /) -> None: ...
    def check_rng_offset(self, offset: int, /) -> None: ...
    def fall_back(self, op: str, has_cpu_kernel: bool, /) -> None: ...
    def refuse_capture(self, op: str, /) -> None:
        """Raise, since the shapes of the op's results cannot be known before it runs."""

    def refuse_in_capture(self, generator_method: str, /) -> None:
        """Raise over a generator's method that a capture forbids."""

    def refuse_collective(self, name: str, /) -> None: ...
    def refuse_event_device(self, event_device: int, stream_device: int, /) -> None: ...
    def refuse_layout(self, op: str, /) -> None: ...
    def refuse_resize(self, /) -> None:
        """Raise, since a storage in an internal format cannot be resized."""

    def view_needs_a_copy(self, format: int, dims: int, /) -> bool: ...


class ShapeHooks(Protocol):
    """Answers for ops in a job that runs by shapes."""

    def facts_of(self, op: str, overload: str, /) -> OpFacts: ...
    def predict(self, op: str, overload: str, arguments: list[Any], /) -> Prediction:
        """Return what a call on host tensors gives, without computing it."""

    def note_stand_in_read(self, /) -> None:
        """Log that the program is reading a value that is not known."""


class LaunchHooks(Protocol):
    """Takes the ops that have not passed the gate."""

    def admit(self, op: IssuedOp, blocking: bool, /) -> bool:
        """Return whether the op may run now. For a blocking op, wait until it may."""

    def queue(self, op: IssuedOp, body: Callable[[], str | None], new_bytes: int, /) -> None:
        """Have the op's stream run `body`. Until then its outputs hold `new_bytes`."""

    def check_safe(self, block: int, /) -> None:
        """Raise if the block is marked as unsafe."""


class OverrunHooks(Protocol):
    """Takes the ops on tensors that have elements beyond the ends of their storages."""

    def stand_ins_for(
        self, op: str, overload: str, tensors: Sequence[Tensor], /
    ) -> Sequence[Tensor]:
        """Raise, or have the device fail. Return the tensors that the op may run on instead."""

    def copy_past_the_end(self, target: Tensor, source: Tensor, non_blocking: bool, /) -> None:
        """Do all that such a copy does."""


class SaturationHooks(Protocol):
    """Sees each op as it runs in saturation mode, with host tensors over the device's bytes."""

    def replace_kernel(self, op: str, arguments: list[Any], device: int, /) -> bool:
        """Run an op that has another kernel in this mode and no results, or else return False."""

    def saturate(
        self,
        op: str,
        overload: str,
        arguments: list[Any],
        results: list[Any],
        device: int,
        is_host_copy: bool,
        /,
    ) -> None:
        """Clamp what the op has computed."""


class OpTimeHooks(Protocol):
    """Says what ops would take on hardware, in a job that runs by shapes."""

    def time_of(
        self,
        op: str,
        overload: str,
        arguments: list[Any],
        results: list[Any],
        blocks: bool,
        is_pinned: bool,
        /,
    ) -> OpTime:
        """Return a call's time. Meta tensors stand for those on the device."""

    def name_of_thread(self) -> str | None:
        """Return the calling thread's name, as a call has it. Each thread asks once."""


class AccessHooks(Protocol):
    """Judges and logs what ops read and write."""

    def current_line(self, /) -> str | None:
        """Return the line of the program that this thread is in."""

    def judge_uses(self, first: DescribedUse, second: DescribedUse, /) -> bool:
        """Log the race of two unordered uses, and return whether the second's data is undefined."""

    def note_changed_upload(self, upload: DescribedUse, writer: str | None, /) -> None:
        """Log that the host has changed a pinned buffer before its upload was over."""

    def log_access(
        self, op: str, lane: Lane, blocks: bool, reads: Sequence[Span], writes: Sequence[Span], /
    ) -> None:
        """Log the spans that one op has used."""


class DownloadHooks(Protocol):
    """Decides when a non-blocking copy to the host shows."""

    def hold(self, download: Download, /) -> None:
        """Keep the download back until the host has waited for it."""

    def deliver_arrived(self, /) -> None:
        """Deliver the downloads that the host has waited for."""

    def deliver_into(self, storage: int, /) -> None:
        """Deliver the downloads into the storage at this address, which the device will use."""


class StreamHooks(Protocol):
    """Serves torch's generic streams and events."""

    def new_stream(self, device: int, priority: int, /) -> int: ...
    def query_stream(self, device: int, stream: int, /) -> bool: ...
    def synchronize_stream(self, device: int, stream: int, /) -> None: ...
    def synchronize_device(self, device: int, /) -> None: ...
    def record_event(self, event: int, device: int, stream: int, work: int, /) -> None:
        """Record the event on the stream, or make it stand for `work` unless that is 0."""

    def wait_event(self, event: int, device: int, stream: int, /) -> None: ...
    def query_event(self, event: int, /) -> bool: ...
    def synchronize_event(self, event: int, /) -> None: ...
    def event_time(self, event: int, /) -> int:
        """Wait for the event, and return when it was reached, in nanoseconds."""


class GraphHooks(Protocol):
    """Takes the ops of the streams that capture a graph, or update one."""

    def capture_on(self, device: int, stream: int, /) -> "Capture | None": ...
    def takes_task(self, op: IssuedOp, waits: bool, is_host_copy: bool, /) -> bool:
        """Return whether the op's stream takes it as a task. Raise if a capture forbids it."""

    def add_task(self, op: IssuedOp, is_host_copy: bool, task: "Task", /) -> None: ...
    def note_freed(self, block: int, /) -> None:
        """Note that this thread is freeing a block that `native.watch_frees` has named."""


class MemoryHooks(Protocol):
    """Serves torch's generic allocator."""

    def allocate(
        self, block: int, device: int, stream: int, nbytes: int, itemsize: int, padding: int, /
    ) -> UntypedStorage | None:
        """Ask the allocator for a block, or raise. Return its bytes if a private pool has them."""

    def keep_workspace(self, device: int, stream: int, nbytes: int, /) -> None:
        """Make a stream's workspace outside the allocator this large, unless it is already."""

    def explain_cpu_error(self, error: str, device: int, stream: int, /) -> None:
        """Raise the device's own error, if a CPU kernel has failed for want of memory."""

    def record_stream(self, block: int, device: int, stream: int, /) -> None: ...
    def empty_cache(self, /) -> None: ...
    def stats(self, device: int, /) -> Mapping[str, int]: ...
    def reset_accumulated_stats(self, device: int, /) -> None: ...
    def reset_peaks(self, device: int, /) -> None: ...
    def free_memory(self, device: int, /) -> int: ...
    def total_memory(self, device: int, /) -> int: ...


class HolderHooks(Protocol):
    """Keeps where in the program each block of weight was made."""

    def note_block(
        self, block: int, nbytes: int, is_recorded: bool, is_a_workspace: bool, /
    ) -> None:
        """Take a new block. Autograd has recorded an op since the last if it `is_recorded`."""


class GroupHooks(Protocol):
    """Serves c10d's backend and its works."""

    def collective(
        self,
        group: int,
        work: int,
        name: str,
        sent: Sequence[Tensor],
        received: Sequence[Tensor],
        reduction: ReduceOp | None,
        rank: int | None,
        input_splits: Sequence[int],
        output_splits: Sequence[int],
        /,
    ) -> None:
        """Issue a collective, a send or a receive. `rank` is its root, or its peer."""

    def start_coalescing(self, group: int, /) -> None: ...
    def end_coalescing(self, group: int, work: int, /) -> None: ...
    def group_seq(self, group: int, /) -> int: ...
    def set_group_timeout(self, group: int, milliseconds: int, /) -> None: ...
    def shut_down_group(self, group: int, /) -> None: ...
    def wait_work(self, work: int, /) -> None: ...
    def work_is_completed(self, work: int, /) -> bool: ...
    def work_seq(self, work: int, /) -> int: ...


class CoreHooks(Protocol):
    """Holds the objects whose hooks need the core to be running."""

    @property
    def launches(self) -> LaunchHooks: ...
    @property
    def overruns(self) -> OverrunHooks: ...
    @property
    def saturating(self) -> SaturationHooks: ...
    @property
    def op_times(self) -> OpTimeHooks: ...
    @property
    def accesses(self) -> AccessHooks: ...
    @property
    def downloads(self) -> DownloadHooks: ...
    @property
    def streams(self) -> StreamHooks: ...
    @property
    def graphs(self) -> GraphHooks: ...
    @property
    def memory(self) -> MemoryHooks: ...
    @property
    def holders(self) -> HolderHooks: ...
    @property
    def groups(self) -> GroupHooks: ...


class BeforeOp(Protocol):
    """Sees each op while the process holds damaged bytes."""

    def __call__(
        self, name: str, overload: str, values: list[Any], is_launched: bool, is_on_host: bool, /
    ) -> Callable[[object], None] | None:
        """Take the op's arguments, and return what to call with its results, if anything."""
