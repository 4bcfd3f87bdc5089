"""Events that come from outside the runtime. Replay feeds these in and derives the rest.

The core takes them as its commands, so whatever changes its state is in the log by construction.
"""

from typing import Annotated, ClassVar

import msgspec

from npu_async.errors import Reason, reason_of, repeatable_message, repeatable_text
from npu_async.events.base import Event, Span, TensorMeta
from npu_async.events.checks import Checks

STEP = "optimizer step"  # the name of the launch that marks one in a script
# A long step is measured from this backward pass to the same of the next. Start-up is over by then.
CYCLE_PASS = 3


class Input(Event):
    """An event that a replay feeds in, as opposed to one that it derives."""


class FaultArmed(Input, tag="fault.armed"):
    spec: str
    waits_for_collective: bool = False  # it can strike nothing else


class Respawn(Input, tag="rank.respawn"):
    pass


class RunAbort(Input, tag="run.abort"):
    reason: str
    is_stuck: bool = False  # every task was waiting, and no timer was set


class RunClose(Input, tag="run.close"):
    status: int = 0  # a script's exit status, or 1 if the program's exception closed the cluster
    checks: Checks | None = None  # of the first world, in a job that had faults
    other_checks: dict[int, Checks] = msgspec.field(default_factory=dict)  # by world


class ProcessStart(Input, tag="process.start"):
    """A real process first uses a device, or learns that it has another rank, world or role."""

    node: str
    env: dict[str, str]
    wall_pid: int
    was: tuple[int, int] | None = None  # its rank and attempt until now
    was_in_world: int = 0
    role: str | None = None


class ProcessLost(Input, tag="process.lost"):
    """A real process has gone without a word."""


class FabricHeard(Input, tag="fabric.heard"):
    """What a real process had sent its communicators by `sent_ns` has now reached them."""

    _routine: ClassVar[bool] = True
    sent_ns: int


class FabricMet(Input, tag="fabric.met"):
    """A real process has met all the others of its work `op` in shared memory, with equal calls."""

    _routine: ClassVar[bool] = True
    op: int


class Call(Input, kw_only=True):
    """Something that a rank's program did."""

    _routine: ClassVar[bool] = True
    # Flags, as `isinstance` is slow on a Struct. Only calls that explain may quote get a line.
    has_source: ClassVar[bool] = False
    is_an_op: ClassVar[bool] = False
    inside: int | None = None  # the launch whose function did it, if not the host
    source: str | None = None  # the program's file and line
    # In a script, if it is neither the main one nor autograd's. Only a collective always has it.
    thread: str | None = None
    replay_of: int | None = None  # the graph whose replay makes it, and not the program


class CallOnOp(Call, kw_only=True):
    """A call that asks about an earlier op, or waits for it."""

    target: int  # the `op` of an earlier launch, record or collective


class RecoveryCall(Call):
    """A call that is a step of a recovery."""

    has_source: ClassVar[bool] = True
    _routine: ClassVar[bool] = False


class ControlCall(RecoveryCall, kw_only=True):
    """A recovery call that may overtake the calls that its rank is blocked in."""

    in_turn: bool = False  # made by a task whose earlier calls are being held back


class Abandon(Call, tag="call.abandon"):
    """The program has stopped waiting for a call."""

    call: int  # the `seq` of a call whose await was cancelled


class ProgramEnd(Call, tag="program.end"):
    error: str | None = None
    gap: str | None = None  # what the emulator lacks, if that is why


class ProcessExit(Call, tag="program.exit"):
    pass


class Allocate(Call, tag="call.allocate"):
    block: int
    nbytes: int
    itemsize: int
    written_by: str | None = None  # "copy" or "fill", which need a working device
    reported: bool = False  # told of afterwards, so no fault can refuse it
    padding: int = 0  # how many of its bytes an internal format adds
    thread_id: int | None = None  # while a private pool takes the requests of some thread


class BlockRequest(msgspec.Struct, array_like=True, gc=False, frozen=True):
    """What one or more allocations of a batch have asked for."""

    nbytes: Annotated[int, msgspec.Meta(ge=1)]
    itemsize: int
    stream: int
    padding: int


class BlockBatch(Call, tag="call.blocks"):
    """Allocations and frees that a script has made without asking, since they were sure to fit.

    A change of 0 or more allocates the request with that index. The blocks get the ids from
    `first_block` on. A change of -n frees the block whose id is n less than the next one's.
    """

    first_block: int
    requests: tuple[BlockRequest, ...]
    changes: tuple[int, ...]
    repeats: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)] = 1  # of all the changes

    def _allocations(self) -> int:
        """Return how many blocks each repeat allocates."""
        return sum(change >= 0 for change in self.changes)

    def _freed_older_blocks(self) -> set[int]:
        """Return the blocks that it frees and has not allocated itself."""
        freed, next_block = set(), self.first_block
        reach = -min(self.changes, default=0)
        for _ in range(self.repeats):
            if next_block - reach >= self.first_block:
                break
            for change in self.changes:
                if change >= 0:
                    next_block += 1
                elif next_block + change < self.first_block:
                    freed.add(next_block + change)
        return freed


class Label(Call, tag="call.label"):
    block: int
    label: str


class KeepWorkspace(Call, tag="call.keep_workspace"):
    """With TASK_QUEUE_ENABLE=2, an op needs a larger workspace than its stream has."""

    nbytes: int


class FirstUse(Call, tag="call.first_use"):
    """A script calls a fused operator for the first time, which shows its NPU code paths."""

    name: str


class Note(Call, tag="call.note"):
    """Asks for a `notice`. It is a call so that a replay gives the notice too."""

    text: str


class Landed(Call, tag="fault.landed"):
    """Where a fault's error, or the stop that followed it, met a script's rank."""

    _routine: ClassVar[bool] = False

    fault: int
    ops: int | None  # how many its host had issued past the fault's point; None if it was before


class Phase(Call, tag="call.phase"):
    """A script enters a part of a training step. Only `explore` asks for these."""

    name: str


class InferenceStep(Call, tag="call.inference_step"):
    """A script that has no optimizer begins a step. Only faults and `explore` ask for these."""


class Threads(Call, tag="call.threads"):
    """Where each of a script's threads was when the clock skipped, by its name."""

    _routine: ClassVar[bool] = False

    sources: dict[str, str]


class Mstx(Call, tag="call.mstx"):
    action: str  # "mark", or a range's "start" or "end"
    message: str
    domain: str
    range: int | None = None


class Free(Call, tag="call.free"):
    block: int


class RecordStream(Call, tag="call.record_stream"):
    block: int


class EmptyCache(Call, tag="call.empty_cache"):
    pass


class SetMemoryFraction(Call, tag="call.set_memory_fraction"):
    fraction: float


class SetAllocatorSettings(Call, tag="call.set_allocator_settings"):
    text: str


class OthersHold(Call, tag="memory.others_hold"):
    """A real process has heard how much of its device the others have."""

    others: tuple[tuple[int, int], ...]  # each one's rank and bytes


class SetOpTimeout(Call, tag="call.set_op_timeout"):
    _routine: ClassVar[bool] = False
    timeout_ns: int | None


class FormatCast(Call, tag="call.format_cast"):
    block: int
    dtype: str
    shape: tuple[int, ...]  # the storage's
    old_format: str
    format: str
    internal_allowed: bool


class WholeStorage(Call):
    """A call that moves all of one storage, in its own format."""

    block: int
    nbytes: int  # without padding
    format: str


class SaveStorage(WholeStorage, tag="call.save_storage"):
    pass


class LoadStorage(WholeStorage, tag="call.load_storage"):
    pass


class CopyStorage(WholeStorage, tag="call.copy_storage"):
    pass


class ShareStorage(Call, tag="call.share_storage"):
    op: int
    block: int
    format: str


class ShareReleased(Call, tag="ipc.released"):
    """The producer finds that a consumer has counted a share down."""

    block: int
    share: int  # its `op`


class OpenShared(Call, tag="call.open_shared"):
    block: int
    nbytes: int
    producer: int  # its rank
    producer_block: int


class IpcCollect(Call, tag="call.ipc_collect"):
    pass


class WatchEvent(Call, tag="call.watch_event"):
    """Begins to watch another process's event, which its stream has not reached yet."""

    op: int


class EventReached(CallOnOp, tag="ipc.event_reached"):
    pass


class RpcInit(Call, tag="call.rpc_init"):
    worker: str
    device_maps: dict[str, dict[str, str]]


class RpcMessage(Call):
    worker: str
    peer: str
    is_request: bool
    devices: tuple[str, ...]  # of its tensors
    nbytes: int


class RpcSend(RpcMessage, tag="call.rpc_send"):
    pass


class RpcReceive(RpcMessage, tag="call.rpc_receive"):
    pass


class NewStream(Call, tag="call.new_stream"):
    pool: str  # "normal", "high", "sync" or "graph"


class LaunchCall(Call, tag="call.launch"):
    has_source: ClassVar[bool] = True
    is_an_op: ClassVar[bool] = True
    op: int
    name: str
    tensors: tuple[TensorMeta, ...]
    duration_ns: int
    opaque: bool = False  # Python code, which may run any number of ops on any tensors
    copies: int = 0  # for copy_: how many of the leading tensors are destinations


class Launches(Call, tag="call.launches"):
    """Consecutive launches that found their stream free and healthy, and have already run."""

    is_an_op: ClassVar[bool] = True
    count: int


class OpTimes(Call, tag="call.op_times"):
    """What consecutive ops of one stream would take on hardware, in a job that runs by shapes."""

    count: int
    host_ns: int  # to issue all of them
    device_ns: int  # to run all of them
    span_ns: int  # from the start of issuing the first to the end of the last, on an idle stream
    waits: bool = False  # The host then waits for the stream, as it does to read a value.


class StepEnded(Call, tag="call.step_ended"):
    """By shapes, an optimizer has issued a step. Those with no pass between them are one."""

    optimizer: int  # They are numbered from 0, in the order of their first steps.
    number: int  # among that optimizer's steps, from 1; the count starts anew at the first pass
    has_had_a_pass: bool = True  # forward or backward
    has_made_up_routing: bool = False


class BackwardBegan(Call, tag="call.backward_began"):
    """In a plan's first two steps, a backward pass has begun that no other has started."""

    step: int
    number: int  # in that step, from 1


class OwnWait(Call, tag="call.own_wait"):
    """By shapes, a thread that takes part in a recovery has slept at `source`, or timed out."""

    length_ns: int  # that the program asked for, the last time
    repeats: int  # since that line was last logged
    ago_ns: int  # how long before this event the last one ended


class Access(Call, tag="call.access"):
    """The bytes that an op reads and writes, for finding races.

    With no `op`, `inside` or `stream`, the access is the host's own.
    """

    has_source: ClassVar[bool] = True
    name: str
    reads: tuple[Span, ...]
    writes: tuple[Span, ...]
    op: int | None = None  # the collective that makes it
    blocks: bool = False  # the host waits for it
    is_checked: bool = False  # by its process, which logs any race itself


class RacingAccess(msgspec.Struct, omit_defaults=True, gc=False, frozen=True):
    """One side of a race. With no `stream` and no `group`, it is the host's."""

    name: str  # empty for a write that no op made
    writes: bool
    source: str | None = None
    stream: int | None = None
    group: str | None = None


class RaceFound(Call, tag="call.race"):
    """Two accesses to the same bytes that nothing orders, in the order of their calls."""

    _routine: ClassVar[bool] = False

    first: RacingAccess
    second: RacingAccess
    is_pinned: bool = False  # the bytes are the host's
    was_freed: bool = False  # the first's tensor was, and the second's has taken its memory
    # If set, the first was captured, the second freed its tensor, and this replay has missed it.
    replay: RacingAccess | None = None


class KernelStep(Call, tag="kernel.step"):
    """A launched function begins an optimizer step."""


class KernelError(Call, tag="kernel.error"):
    """A launched function has raised."""

    _routine: ClassVar[bool] = False
    error: str
    is_bad_index: bool = False  # or address; the device finds it, and so it is an error of that
    reason: Reason | None = None
    device_text: str = ""  # what the device says of a bad index


def kernel_error(
    error: BaseException, is_bad_index: bool, inside: int | None = None
) -> KernelError:
    """Return the event for an exception that a launched function has raised."""
    is_bad_index = is_bad_index or reason_of(error) == "bad-address"
    text = repeatable_message(error) if is_bad_index else ""
    return KernelError(repeatable_text(error), is_bad_index, reason_of(error), text, inside=inside)


class RecordEvent(Call, tag="call.record_event"):
    op: int


class WaitEvent(CallOnOp, tag="call.wait_event"):
    pass


class AwaitLaunch(CallOnOp, tag="call.await_launch"):
    has_source: ClassVar[bool] = True


class SynchronizeEvent(CallOnOp, tag="call.synchronize_event"):
    has_source: ClassVar[bool] = True
    timed: bool = False  # reads the time too, which drains the task queue first


class QueryEvent(CallOnOp, tag="call.query_event"):
    pass


class QueryStream(Call, tag="call.query_stream"):
    pass


class Synchronize(Call, tag="call.synchronize"):
    """Waits for `stream`, or with none for the whole device."""

    has_source: ClassVar[bool] = True
    reads: TensorMeta | None = None
    at_exit: bool = False  # torch_npu's exit hook, which ignores device errors
    copy: bool = False  # within a blocking copy, which has its own text for an untagged error
    within_op: bool = False  # a script's op waits to run at once, as it may only by chance


class MarkAllUnsafe(RecoveryCall, tag="call.mark_all_unsafe"):
    pass


class MarkSafe(Call, tag="call.mark_safe"):
    has_source: ClassVar[bool] = True
    block: int


class SetUnsafeCheck(RecoveryCall, tag="call.set_unsafe_check"):
    enabled: bool


class NewGroup(Call, tag="call.new_group"):
    ranks: tuple[int, ...]
    timeout_ns: int
    store: str | None = None  # tells it from another job's group of the same name
    rank_table: bool = False  # the process has a usable one
    exec_timeout_s: int | None = None  # these six are from `hccl_config`
    buffer_name: str | None = None
    buffer_mib: int | None = None
    expansion_mode: int | None = None
    retry_enable: str | None = None
    retry_params: str | None = None
    has_host_ips: bool = True  # in its rank table


class SetEnvironment(Call, tag="call.set_environment"):
    env: dict[str, str]


class SetGroupTimeout(Call, tag="call.set_group_timeout"):
    timeout_ns: int
    ephemeral: bool = False  # added, until the first work that got it completes


class GetGroupStream(Call, tag="call.get_group_stream"):
    pass


class DestroyGroup(Call, tag="call.destroy_group"):
    pass


class Collective(Call, tag="call.collective"):
    """Any collective or point-to-point call. `root` and `peers` are ranks within the group."""

    has_source: ClassVar[bool] = True
    is_an_op: ClassVar[bool] = True
    op: int
    name: str
    inputs: tuple[TensorMeta, ...] = ()
    outputs: tuple[TensorMeta, ...] = ()
    reduce_op: str | None = None
    root: int | None = None
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    peers: tuple[int, ...] = ()  # one for each input (sent), then one for each output (received)
    spans_devices: bool = False
    called_from: str | None = None  # in a script, the line that called the function of `source`


class WaitWork(CallOnOp, tag="call.wait_work"):
    has_source: ClassVar[bool] = True
    host: bool = False  # awaited, rather than waited for by the current stream


class QueryWork(CallOnOp, tag="call.query_work"):
    pass


class DropWork(CallOnOp, tag="call.drop_work"):
    """A script has dropped a work that it never waited for, and that still held memory."""


class PollAsyncError(Call, tag="call.poll_async_error"):
    pass


class GetCommName(Call, tag="call.get_comm_name"):
    init_comm: bool


class SetCommName(Call, tag="call.set_comm_name"):
    name: str


class SetWatchdogStatus(RecoveryCall, tag="call.set_watchdog_status"):
    status: int


class ClearWorkmetaList(RecoveryCall, tag="call.clear_workmeta_list"):
    pass


class ResumeComms(RecoveryCall, tag="call.resume_hccl_comm"):
    pass


class AbortComms(RecoveryCall, tag="call.abort_hccl_comm"):
    pass


class DeleteStoreKeys(RecoveryCall, tag="call.delete_store_keys"):
    pass


class RebuildStreams(RecoveryCall, tag="call.rebuild_streams"):
    pass


class SetForceStop(RecoveryCall, tag="call.set_force_stop"):
    enabled: bool


class StopDevice(ControlCall, tag="call.stop_device"):
    device_only: bool = False  # the native call, which leaves the flag and the watchdogs alone


class RestartDevice(ControlCall, tag="call.restart_device"):
    rebuild_all_resources: bool
    disable_tensor_unsafe_check: bool
    device_only: bool = False


class CheckUce(ControlCall, tag="call.check_uce_in_memory"):
    pass


class ReinitGroup(ControlCall, tag="call.reinit_process_group"):
    rebuild_link: bool
