"""What torch_npu's and HCCL's environment variables come to, as one frozen value."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from npu_async.settings.execution import Execution
from npu_async.settings.limits import MILLISECOND, SECOND
from npu_async.settings.variables.reading import BadValue, Reading, read_variables
from npu_async.settings.variables.row import Reader

DEFAULT_EXEC_TIMEOUT = 1836
DEFAULT_GROUP_TIMEOUT = 1800
_DEFAULT_STATUS_INTERVAL = 2
_CONNECT_GRACE = 20  # seconds that HCCL waits longer than it is told to


class ErrorMode(IntEnum):
    """The values of TORCH_HCCL_ASYNC_ERROR_HANDLING."""

    NO_HANDLING = 0
    TEAR_DOWN = 1
    CLEAN_UP_ONLY = 2
    SKIP_CLEAN_UP = 3

    @property
    def is_fatal(self) -> bool:
        """Whether the watchdog ends the process over an error."""
        return self in (ErrorMode.TEAR_DOWN, ErrorMode.SKIP_CLEAN_UP)


class MemoryReuse(IntEnum):
    """The values of MULTI_STREAM_MEMORY_REUSE: how a work keeps its tensors' memory."""

    RECORD = 0  # they are recorded on its stream
    ERASE = 1  # and a wait takes that back, for those that are still alive
    STASH = 2  # they stay alive until a wait
    ERASE_FREED_INPUTS = 3  # a wait takes back the records of its inputs, even of freed ones


@dataclass(frozen=True, slots=True)
class Settings:
    """What the variables say. Times are in nanoseconds, and None is never."""

    visible_devices: str | None
    task_queue: bool
    keeps_workspaces_apart: bool  # from the caching allocator, and so from its statistics
    launch_blocking: bool
    streams_per_pool: int
    compact_errors: bool
    gelu_is_tanh: bool  # whatever form is asked for
    matmul_is_one_op: bool  # to DTensor, which otherwise sees its steps
    races_only_warn: bool
    refusals_only_warn: bool
    allows_fallback: bool  # of an op with no kernel, to the CPU
    error_mode: ErrorMode
    blocking_wait: bool
    execution: Execution
    event_timeout: int | None
    connect_timeout: int
    device_sync_timeout: int | None
    stream_sync_timeout: int | None
    allocator: tuple[str | None, str | None]  # torch_npu's variable, and torch's
    memory_reuse: MemoryReuse
    flattens_lists: bool  # in scatter and all-to-all, which are otherwise sends and receives
    hccl_buffer: int  # bytes; a communicator takes two
    p2p_buffer: int
    has_port_range: bool
    desync_debug: bool
    status_folder: str | None
    status_interval: int
    inf_nan: tuple[bool, bool]  # whether the mode is asked for, and whether it is forced off
    silent_check: tuple[int, str]  # NPU_ASD_ENABLE and NPU_ASD_CONFIG
    monitoring: bool
    dump_on_timeout: bool
    heartbeat_timeout: int
    dump_poll_period: int
    trace_buffer_size: int
    dump_prefix: str
    rank_table_file: str | None
    zero_copy: bool
    root_info_subcomm: bool
    p2p_communicators: bool
    algorithms: Mapping[int, str]
    comm_names_supported: bool
    refused_by_hccl: BadValue | None  # It fails the next call that connects.

    @property
    def exec_timeout(self) -> int | None:
        """HCCL_EXEC_TIMEOUT as torch_npu reads it, in whole seconds."""
        return self.execution.timeout // SECOND * SECOND or None

    def work_timeout(self, group_timeout: int) -> int | None:
        """Return how long the watchdog allows a work.

        Mode 1 replaces PyTorch's default, and only that.
        """
        if self.error_mode is not ErrorMode.TEAR_DOWN:
            return group_timeout
        if group_timeout != DEFAULT_GROUP_TIMEOUT * SECOND:
            return group_timeout
        return None if self.exec_timeout is None else self.exec_timeout + group_timeout

    @property
    def launch_warning_after(self) -> int:
        """How long a work may go unstarted before the watchdog warns of it."""
        limit = self.exec_timeout or 0
        return limit - 30 * SECOND if 150 * SECOND < limit < 630 * SECOND else 600 * SECOND

    @property
    def early_dump_after(self) -> int:
        """How long a work may wait before the flight recorder is dumped."""
        return max(60 * SECOND, (self.exec_timeout or DEFAULT_EXEC_TIMEOUT * SECOND) - 60 * SECOND)


def _error_mode(reading: Reading, blocking_wait: bool, desync_debug: bool) -> ErrorMode:
    """Return the mode of error handling, which blocking waits and desync debugging override."""
    names = "TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING"
    mode = ErrorMode(reading.of_either_name(*names))
    if blocking_wait:
        return ErrorMode.NO_HANDLING
    return ErrorMode.TEAR_DOWN if desync_debug and mode is ErrorMode.NO_HANDLING else mode


def _event_timeout(given: int | None, execution: Execution) -> int | None:
    """Return how long a stream waits for an event. A negative number stands for the default."""
    if given is None or given < 0:
        exec_seconds = execution.timeout // SECOND
        given = exec_seconds + 30 if exec_seconds else 0
    return given * SECOND or None


def read_settings(env: Mapping[str, str]) -> Settings:
    """Return what an environment says. A variable with a bad value has its default."""
    reading = read_variables(env)
    value = reading.values
    launch_blocking, task_queue = value["ASCEND_LAUNCH_BLOCKING"], value["TASK_QUEUE_ENABLE"]
    blocking_wait = reading.of_either_name("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
    desync_debug = bool(reading.of_either_name("TORCH_HCCL_DESYNC_DEBUG", "HCCL_DESYNC_DEBUG"))
    is_compatible = value["TORCH_NPU_USE_COMPATIBLE_IMPL"] == "1"
    saves_status = value["TORCH_HCCL_STATUS_SAVE_ENABLE"]
    status_interval = max(0, value["TORCH_HCCL_STATUS_SAVE_INTERVAL"]) or _DEFAULT_STATUS_INTERVAL
    port_ranges = value["HCCL_HOST_SOCKET_PORT_RANGE"], value["HCCL_NPU_SOCKET_PORT_RANGE"]
    execution = Execution(
        timeout=value["HCCL_EXEC_TIMEOUT"],
        mode=value["HCCL_OP_EXPANSION_MODE"],
        retry_levels=value["HCCL_OP_RETRY_ENABLE"],
        retry_wait=value["HCCL_OP_RETRY_PARAMS"],
    )
    return Settings(
        visible_devices=value["ASCEND_RT_VISIBLE_DEVICES"],
        task_queue=task_queue != 0 and not launch_blocking,
        keeps_workspaces_apart=task_queue == 2 and not launch_blocking,
        launch_blocking=launch_blocking,
        streams_per_pool=8 if value["STREAMS_PER_DEVICE"] == 8 else 32,
        compact_errors=value["TORCH_NPU_COMPACT_ERROR_OUTPUT"],
        gelu_is_tanh=not is_compatible,
        matmul_is_one_op=not is_compatible,
        races_only_warn=value["NPU_ASYNC_RACES"] == "warn",
        refusals_only_warn=value["NPU_ASYNC_OPERATOR_REFUSALS"] == "warn",
        allows_fallback=not value["TORCH_NPU_FALLBACK_CPU_DISABLE"],
        error_mode=_error_mode(reading, blocking_wait, desync_debug),
        blocking_wait=blocking_wait,
        execution=execution,
        event_timeout=_event_timeout(value["HCCL_EVENT_TIMEOUT"], execution),
        connect_timeout=(value["HCCL_CONNECT_TIMEOUT"] + _CONNECT_GRACE) * SECOND,
        device_sync_timeout=(value["ACL_DEVICE_SYNC_TIMEOUT"] or 0) * SECOND or None,
        stream_sync_timeout=max(0, value["ACL_STREAM_TIMEOUT"] or 0) * MILLISECOND or None,
        allocator=(value["PYTORCH_NPU_ALLOC_CONF"], value["PYTORCH_ALLOC_CONF"]),
        memory_reuse=MemoryReuse(value["MULTI_STREAM_MEMORY_REUSE"]),
        flattens_lists=not is_compatible,
        hccl_buffer=value["HCCL_BUFFSIZE"] << 20,
        p2p_buffer=value["P2P_HCCL_BUFFSIZE"] << 20,
        has_port_range=all(port_ranges),
        desync_debug=desync_debug and not blocking_wait,
        status_folder=value["TORCH_HCCL_STATUS_SAVE_PATH"] or "/tmp" if saves_status else None,
        status_interval=status_interval * SECOND,
        inf_nan=(value["INF_NAN_MODE_ENABLE"], value["INF_NAN_MODE_FORCE_DISABLE"]),
        silent_check=(int(value["NPU_ASD_ENABLE"]), value["NPU_ASD_CONFIG"] or ""),
        monitoring=value["TORCH_HCCL_ENABLE_MONITORING"],
        dump_on_timeout=value["TORCH_HCCL_DUMP_ON_TIMEOUT"],
        heartbeat_timeout=max(0, value["TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"]) * SECOND,
        dump_poll_period=max(1, value["TORCH_HCCL_COORD_CHECK_MILSEC"]) * MILLISECOND,
        trace_buffer_size=max(0, value["TORCH_HCCL_TRACE_BUFFER_SIZE"]),
        dump_prefix=value["TORCH_HCCL_DEBUG_INFO_TEMP_FILE"],
        rank_table_file=value["RANK_TABLE_FILE"] or None,
        zero_copy=value["TORCH_HCCL_ZERO_COPY"],
        root_info_subcomm=value["ROOTINFO_SUBCOMM_ENABLE"],
        p2p_communicators=value["P2P_HCCL_BUFFSIZE"] != 0,
        algorithms=value["HCCL_ALGO"] or {},
        comm_names_supported=value["NPU_ASYNC_HCCL_COMM_NAME"],
        refused_by_hccl=reading.refused_by(Reader.HCCL),
    )
