"""torch_npu's and HCCL's environment variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from npu_async.errors import InputError
from npu_async.settings.limits import MAX_SECONDS, MILLISECOND, SECOND

DEFAULT_EXEC_TIMEOUT = 1836
DEFAULT_GROUP_TIMEOUT = 1800
_ALGORITHMS = (
    "ring",
    "H-D_R",
    "NHR",
    "NHR_V1",
    "NB",
    "AHC",
    "pipeline",
    "pairwise",
    "NA",
    "fullmesh",
)
# They change what a program sees on hardware, and are not emulated.
_IGNORED = """
    ACL_DUMP_DATA ACL_OP_INIT_MODE CPU_AFFINITY_CONF NSLB_CP
    OOM_SNAPSHOT_ENABLE PERF_DUMP_CONFIG PER_STREAM_QUEUE PYTORCH_NO_NPU_MEMORY_CACHING
    RESUME_MODE_ENABLE TORCH_NPU_LEGACY_IMPL_LIST TORCH_NPU_LOGS
""".split()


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
    exec_timeout: int | None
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
    op_retry_after: int | None  # how long a dead link has to come back
    desync_debug: bool
    status_folder: str | None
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


class _Reader:
    """Reads variables by type, and remembers which ones were asked for."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.asked_for: set[str] = set()

    def text(self, name: str) -> str | None:
        self.asked_for.add(name)
        return self._env.get(name)

    def preferring_torch(self, name: str) -> str:
        """Return the one of a variable's two spellings that counts."""
        self.asked_for.add(f"TORCH_{name}")
        return f"TORCH_{name}" if f"TORCH_{name}" in self._env else name

    def integer(
        self, name: str, default: int, low: int = -MAX_SECONDS, high: int = MAX_SECONDS
    ) -> int:
        text = self.text(name)
        if not text:
            return default
        number = re.fullmatch(r"\s*([+-]?[0-9]{1,18})(\.[0-9]*)?\s*", text)
        if number is None or not low <= int(number[1]) <= high:
            raise InputError(f"{name} should be an integer from {low} to {high}, not {text!r}")
        return int(number[1])

    def flag(self, name: str, default: bool = False) -> bool:
        text = self.text(name)
        if not text:
            return default
        if text.lower() in ("1", "y", "yes", "t", "true"):
            return True
        if text.lower() in ("0", "n", "no", "f", "false"):
            return False
        raise InputError(f"{name} should be 0 or 1, not {text!r}")

    def choice(self, name: str, default: str, *others: str) -> str:
        """Read a variable that must be the default or one of the others."""
        if (text := self.text(name) or default) not in (default, *others):
            raise InputError(f"{name} should be {' or '.join((default, *others))}, not {text!r}")
        return text

    def timeout(self, name: str, default: int) -> int:
        """Read a number of seconds, of which a negative one stands for the default."""
        seconds = self.integer(name, default)
        return default if seconds < 0 else seconds


def _error_mode(read: _Reader, blocking_wait: bool, desync_debug: bool) -> ErrorMode:
    """Read the mode of error handling, which blocking waits and desync debugging override."""
    mode = ErrorMode(read.integer(read.preferring_torch("HCCL_ASYNC_ERROR_HANDLING"), 1, 0, 3))
    if blocking_wait:
        return ErrorMode.NO_HANDLING
    return ErrorMode.TEAR_DOWN if desync_debug and mode is ErrorMode.NO_HANDLING else mode


def _algorithms(text: str | None) -> dict[int, str]:
    """Read HCCL_ALGO into an algorithm for each level.

    A form such as `allreduce=level0:NA;level1:ring/allgather=...` is only checked.
    """
    chosen, text = {}, (text or "").replace(" ", "")
    if "=" in text:
        for part in text.split("/"):
            _algorithms(part.rpartition("=")[2])
        return {}
    for item in filter(None, text.split(";")):
        match = re.fullmatch(r"level([0-2]):(.*)", item)
        if match is None or match[2] not in _ALGORITHMS:
            raise InputError(
                f"HCCL_ALGO should look like 'level0:NA;level1:ring', with an algorithm from "
                f"{', '.join(_ALGORITHMS)}; cannot read {item!r}"
            )
        chosen[int(match[1])] = match[2]
    return chosen


def _op_retry_after(read: _Reader) -> int | None:
    """Return how long HCCL's retries wait for a dead link, or None if they are off."""
    given = dict(re.findall(r"(\w+) *: *(\d{1,9})", read.text("HCCL_OP_RETRY_PARAMS") or ""))
    if not re.search(r"L\d *: *1", read.text("HCCL_OP_RETRY_ENABLE") or ""):
        return None
    later = (int(given.get("MaxCnt", 1)) - 1) * int(given.get("IntervalTime", 1000))
    return (int(given.get("HoldTime", 5000)) + max(0, later)) * MILLISECOND


def _read(read: _Reader) -> Settings:
    """Read every setting. This is the one place that names the variables."""
    launch_blocking = read.integer("ASCEND_LAUNCH_BLOCKING", 0) != 0
    task_queue = read.integer("TASK_QUEUE_ENABLE", 1, 0, 2)
    blocking_wait = read.flag(read.preferring_torch("HCCL_BLOCKING_WAIT"))
    exec_timeout = read.timeout("HCCL_EXEC_TIMEOUT", DEFAULT_EXEC_TIMEOUT)
    event_timeout = read.timeout("HCCL_EVENT_TIMEOUT", exec_timeout and exec_timeout + 30)
    ranges = [read.text(f"HCCL_{side}_SOCKET_PORT_RANGE") for side in ("HOST", "NPU")]
    desync_debug = read.integer(read.preferring_torch("HCCL_DESYNC_DEBUG"), 0, 0, 1) != 0
    is_compatible = read.text("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    folder = read.text("TORCH_HCCL_STATUS_SAVE_PATH") or "/tmp"
    return Settings(
        visible_devices=read.text("ASCEND_RT_VISIBLE_DEVICES"),
        task_queue=task_queue != 0 and not launch_blocking,
        keeps_workspaces_apart=task_queue == 2 and not launch_blocking,
        launch_blocking=launch_blocking,
        streams_per_pool=8 if read.text("STREAMS_PER_DEVICE") == "8" else 32,
        compact_errors=read.flag("TORCH_NPU_COMPACT_ERROR_OUTPUT"),
        gelu_is_tanh=not is_compatible,
        matmul_is_one_op=not is_compatible,
        races_only_warn=read.choice("NPU_ASYNC_RACES", "fail", "warn") == "warn",
        refusals_only_warn=read.choice("NPU_ASYNC_OPERATOR_REFUSALS", "raise", "warn") == "warn",
        allows_fallback=read.text("TORCH_NPU_FALLBACK_CPU_DISABLE") != "1",
        error_mode=_error_mode(read, blocking_wait, desync_debug),
        blocking_wait=blocking_wait,
        exec_timeout=exec_timeout * SECOND or None,
        event_timeout=event_timeout * SECOND or None,
        # HCCL waits 20 s longer than it is told to.
        connect_timeout=(read.integer("HCCL_CONNECT_TIMEOUT", 120, 120, 7200) + 20) * SECOND,
        device_sync_timeout=read.integer("ACL_DEVICE_SYNC_TIMEOUT", 0, 1) * SECOND or None,
        stream_sync_timeout=max(0, read.integer("ACL_STREAM_TIMEOUT", 0)) * MILLISECOND or None,
        allocator=(read.text("PYTORCH_NPU_ALLOC_CONF"), read.text("PYTORCH_ALLOC_CONF")),
        memory_reuse=MemoryReuse(read.integer("MULTI_STREAM_MEMORY_REUSE", 1, 0, 3)),
        flattens_lists=not is_compatible,
        hccl_buffer=read.integer("HCCL_BUFFSIZE", 200, 1) << 20,
        p2p_buffer=(p2p_buffer := read.integer("P2P_HCCL_BUFFSIZE", 20, 0) << 20),
        has_port_range=all(ranges),
        op_retry_after=_op_retry_after(read),
        desync_debug=desync_debug,
        status_folder=folder if read.flag("TORCH_HCCL_STATUS_SAVE_ENABLE") else None,
        inf_nan=(read.flag("INF_NAN_MODE_ENABLE", True), read.flag("INF_NAN_MODE_FORCE_DISABLE")),
        silent_check=(read.integer("NPU_ASD_ENABLE", 0, 0, 3), read.text("NPU_ASD_CONFIG") or ""),
        monitoring=read.flag("TORCH_HCCL_ENABLE_MONITORING"),
        dump_on_timeout=read.flag("TORCH_HCCL_DUMP_ON_TIMEOUT"),
        heartbeat_timeout=read.integer("TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC", 600, 0) * SECOND,
        dump_poll_period=read.integer("TORCH_HCCL_COORD_CHECK_MILSEC", 1000, 1) * MILLISECOND,
        trace_buffer_size=read.integer("TORCH_HCCL_TRACE_BUFFER_SIZE", 0, 0),
        dump_prefix=read.text("TORCH_HCCL_DEBUG_INFO_TEMP_FILE") or "/tmp/hccl_trace_rank_",
        rank_table_file=read.text("RANK_TABLE_FILE") or None,
        zero_copy=read.flag("TORCH_HCCL_ZERO_COPY"),
        root_info_subcomm=read.flag("ROOTINFO_SUBCOMM_ENABLE"),
        p2p_communicators=p2p_buffer != 0,
        algorithms=_algorithms(read.text("HCCL_ALGO")),
        comm_names_supported=read.flag("NPU_ASYNC_HCCL_COMM_NAME", True),
    )


def read_settings(env: Mapping[str, str]) -> Settings:
    """Return what an environment says, and refuse a value that cannot be read."""
    return _read(_Reader(env))


def _variables() -> frozenset[str]:
    """Return the names of the emulated variables, by reading an empty environment."""
    reader = _Reader({})
    _read(reader)
    return frozenset(reader.asked_for)


VARIABLES = _variables()


def emulated_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the part of an environment that the emulator reads."""
    return {name: env[name] for name in sorted(VARIABLES) if name in env}


def ignored_variables(env: Mapping[str, str]) -> list[str]:
    """Return the variables that are set and matter on hardware, but are not emulated."""
    return [name for name in _IGNORED if env.get(name, "0") not in ("", "0")]
