"""The table of variables. `benchmarks/audit` compares it with upstream, and the docs show it."""

from npu_async.settings.variables import noted_rows, parsers
from npu_async.settings.variables.parsers import (
    at_least,
    boolean,
    digits,
    integer,
    leading_integer,
    level,
    one_of,
    switch,
)
from npu_async.settings.variables.row import Reader, Row, Use

_EMULATOR, _IMPORT, _GROUP = Reader.EMULATOR, Reader.IMPORT, Reader.GROUP
_C10D, _HCCL = Reader.C10D, Reader.HCCL


def _with_older_name(row: Row) -> tuple[Row, Row]:
    """Return a row, and one for the name without `TORCH_` that counts if this one is not set."""
    name, effect = row.names.removeprefix("TORCH_"), "The older name of the above"
    return row, Row(name, effect, None, row.parse, row.reader, yields_to=row.names)


_DEVICE = (
    Row("ASCEND_RT_VISIBLE_DEVICES", "The devices that each server uses, which ranks fill in turn"),
    Row(
        "TASK_QUEUE_ENABLE",
        "0 turns the task queue off. 2 keeps a script's [workspaces](operators.md#memory) outside "
        "the allocator",
        "1",
        level(2),
    ),
    Row("ASCEND_LAUNCH_BLOCKING", "Turns the task queue off, and waits for each op", "0", switch),
    Row("STREAMS_PER_DEVICE", "Or 8: the size of a stream pool", "32", leading_integer),
    Row(
        "ACL_DEVICE_SYNC_TIMEOUT",
        "Seconds that a wait for the device may take; then error 507046",
        parse=at_least(1),
    ),
    Row("ACL_STREAM_TIMEOUT", "The same for a stream, in milliseconds", parse=leading_integer),
    Row(
        "PYTORCH_NPU_ALLOC_CONF PYTORCH_ALLOC_CONF",
        "The allocator's options; set only one. Those for pinned memory are only checked",
    ),
    Row("TORCH_NPU_USE_COMPATIBLE_IMPL", "1 gives `gelu` its exact form, and not the tanh form"),
    Row(
        "TORCH_NPU_FALLBACK_CPU_DISABLE",
        "Refuses an op that has no kernel on hardware; by default it warns and runs on the CPU",
        "0",
        switch,
    ),
    Row("TORCH_NPU_COMPACT_ERROR_OUTPUT", "Leaves the `[ERROR]` suffix off", "0", switch),
    Row("INF_NAN_MODE_ENABLE", "0 asks for saturation mode, which only a 310P grants", "1", switch),
    Row("INF_NAN_MODE_FORCE_DISABLE", "Forces saturation mode on an A2 or A3", "0", switch),
    Row(
        "NPU_ASD_CONFIG",
        "`enable:true` checks each optimizer step's gradients for a spike, and logs it",
        parse=parsers.silent_check_options,
        reader=_IMPORT,
    ),
    Row(
        "NPU_ASD_ENABLE",
        "Without the above, 1 does the same, and 2 and 3 raise as well",
        "0",
        one_of("0 1 2 3"),
        _IMPORT,
        yields_to="NPU_ASD_CONFIG",
    ),
)

_GROUPS = (
    *_with_older_name(
        Row(
            "TORCH_HCCL_ASYNC_ERROR_HANDLING",
            "On a timeout or an async error: 0 does not watch, 1 and 3 kill the rank, 2 logs and "
            "drops the work",
            "1",
            level(3),
            _GROUP,
        )
    ),
    *_with_older_name(
        Row(
            "TORCH_HCCL_BLOCKING_WAIT",
            "`wait()` polls, and raises timeouts and async errors. Forces mode 0",
            "0",
            boolean,
            _C10D,
        )
    ),
    *_with_older_name(
        Row(
            "TORCH_HCCL_DESYNC_DEBUG",
            "Raises mode 0 to 1. A timeout logs which ranks were missing",
            "0",
            level(1),
            _GROUP,
        )
    ),
    Row(
        "HCCL_EVENT_TIMEOUT",
        "Seconds that a stream waits for an event; by default `HCCL_EXEC_TIMEOUT` plus 30",
        parse=leading_integer,
    ),
    Row("TORCH_HCCL_TRACE_BUFFER_SIZE", "Flight recorder entries", "0", integer, _C10D),
    Row(
        "TORCH_HCCL_ENABLE_MONITORING TORCH_HCCL_DUMP_ON_TIMEOUT",
        "A dump on timeout needs both, and a buffer",
        "0",
        boolean,
        _C10D,
    ),
    Row("TORCH_HCCL_DEBUG_INFO_TEMP_FILE", "A dump's path, less the rank", "/tmp/hccl_trace_rank_"),
    Row("TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC", "A watchdog's wait for dumps", "600", integer, _C10D),
    Row("TORCH_HCCL_COORD_CHECK_MILSEC", "How often to poll for a dump", "1000", integer, _C10D),
    Row("TORCH_HCCL_STATUS_SAVE_ENABLE", "Keeps a file of each group's latest call", "0", switch),
    Row("TORCH_HCCL_STATUS_SAVE_PATH", "That file's folder", "/tmp"),
    Row("TORCH_HCCL_STATUS_SAVE_INTERVAL", "Seconds between its updates", "2", leading_integer),
    Row(
        "RANK_TABLE_FILE",
        "A v1.0 or v1.2 table of up to 16 MiB, which places the async API's ranks. An unusable one "
        "is passed over, with a `notice` in the log",
    ),
    Row("ROOTINFO_SUBCOMM_ENABLE", "Derives a group's communicator from the world's", "0", switch),
    Row(
        "TORCH_HCCL_ZERO_COPY",
        "With expandable segments, adds a communicator for each server",
        "0",
        switch,
    ),
    Row(
        "P2P_HCCL_BUFFSIZE",
        "MiB. A pair's communicator takes twice that; with 0 there is none",
        "20",
        at_least(0),
        _GROUP,
    ),
    Row(
        "MULTI_STREAM_MEMORY_REUSE",
        "How a script's collective keeps its tensors' memory. 0 records them on its stream; with 1 "
        "a wait takes that back; 2 keeps them alive until the wait; with 3 the wait takes it back "
        "for inputs, even freed ones",
        "1",
        level(3),
        _GROUP,
    ),
)

_COMMUNICATORS = (
    Row("HCCL_CONNECT_TIMEOUT", "Seconds; the wait is 20 longer", "120", digits(120, 7200), _HCCL),
    Row(
        "HCCL_EXEC_TIMEOUT",
        "Seconds that a device waits for a peer; 0 is for ever. A 310P rounds it down to a "
        "multiple of 68. Mode 1 turns a group timeout of exactly 1800 into this plus 1800",
        "1836",
        parsers.seconds,
        _HCCL,
    ),
    Row(
        "HCCL_OP_EXPANSION_MODE",
        "With `AIV`, a collective that the vector cores can run waits for at most 1,091 s. `AIV` "
        "and `HOST` turn op retry off",
        parse=one_of("AI_CPU AICPU_TS AICPU_CacheDisable AIV CCU_MS CCU_SCHED HOST HOST_TS"),
        reader=_HCCL,
    ),
    Row(
        "HCCL_OP_RETRY_ENABLE",
        "Turns [op retry](#op-retry) on between servers (`L1`) or super pods (`L2`)",
        "L1:0,L2:0",
        parsers.retry_levels,
        _HCCL,
    ),
    Row(
        "HCCL_OP_RETRY_PARAMS",
        "Its tries, and the milliseconds before the first and between them",
        "MaxCnt:1,HoldTime:5000,IntervalTime:1000",
        parsers.retry_wait,
        _HCCL,
    ),
    Row(
        "HCCL_ALGO",
        "The algorithm between servers, for [durations](step-time.md#links). A form for each op is "
        "only checked",
        parse=parsers.algorithms,
        reader=_HCCL,
    ),
    Row("HCCL_BUFFSIZE", "MiB. Each communicator takes twice that", "200", digits(1), _HCCL),
    Row(
        "HCCL_HOST_SOCKET_PORT_RANGE HCCL_NPU_SOCKET_PORT_RANGE",
        "With both set, several processes may have communicators on one device",
    ),
)

_OWN = (
    Row(
        "NPU_ASYNC_OPERATOR_REFUSALS",
        "With `warn`, an op that [hardware would refuse](fidelity.md#operators) runs, with a note",
        "raise",
        one_of("raise warn"),
        _EMULATOR,
    ),
    Row(
        "NPU_ASYNC_RACES",
        "With `warn`, a [race](races.md#a-race-in-a-library) is logged and fails nothing",
        "fail",
        one_of("fail warn"),
        _EMULATOR,
    ),
    Row("NPU_ASYNC_HCCL_COMM_NAME", "0 is an HCCL with no such names", "1", boolean, _EMULATOR),
)

_SCRIPTS = (
    Row("TORCH_TRANSFER_TO_NPU", "1 imports `transfer_to_npu` with torch_npu", "0"),
    Row("TORCH_NPU_DEVICE_CAPABILITY", "What `get_device_capability` returns, such as `8.0`"),
    Row("TORCH_NPU_WARNING_DISABLE", "1 silences torch_npu's warnings", "0", leading_integer),
    Row(
        "TORCH_NPU_DISABLED_WARNING",
        "The older name of the above",
        parse=leading_integer,
        yields_to="TORCH_NPU_WARNING_DISABLE",
    ),
    Row("TORCH_ACL_INIT_CONFIG_PATH", "A file of ACL's settings, which is only checked"),
    Row("ASCEND_WORK_PATH", "Where the profiler writes by default"),
    Row("TRITON_ALL_BLOCKS_PARALLEL", "Lifts the limit on a Triton kernel's grid"),
    Row(
        """
        TORCH_DEVICE_BACKEND_AUTOLOAD TORCH_FORCE_WEIGHTS_ONLY_LOAD TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD
        """,
        "As in torch",
    ),
    Row(
        "PYTHONHASHSEED",
        "One [hash seed](scripts.md#hash-seeds) for all ranks, which are then forks",
    ),
    Row("NPU_ASYNC_HOST_MEMORY", "A limit on [the host's memory](plan.md#the-hosts-memory)"),
    Row("NPU_ASYNC_SCRATCH_GIB", "A limit on the files of a job [by shapes](shapes.md)", "4"),
)

_OTHERS = (
    Row("NPU_ASYNC_CACHE", "The folder of [the native backend](scripts.md#the-native-backend)"),
    Row("NPU_ASYNC_ROLE", "The [role](roles.md#names) of a process and its children"),
    Row("NPU_ASYNC_SECRET", "Admits a node to a job of [several nodes](scripts.md#several-nodes)"),
    Row("NPU_ASYNC_UPSTREAM", "A checkout of [upstream's tests](fidelity.md#upstreams-own-tests)"),
    Row(
        """
        RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT
        TORCHELASTIC_RESTART_COUNT
        """,
        "Set by the launcher",
    ),
    Row(
        """
        ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME ASCEND_OPP_PATH ASCEND_CUSTOM_OPP_PATH LD_PRELOAD CC
        TP_SOCKET_IFNAME BISHENG_INSTALL_PATH LIBTORCH_NPU_PATH CI PWD PY_DIR_PATH
        """,
        "Where a machine's software and network are",
    ),
    Row(
        """
        TORCHINDUCTOR_CACHE_DIR TORCHINDUCTOR_COMPILE_THREADS TORCHINDUCTOR_WORKER_LOGPATH
        TORCHINDUCTOR_WORKER_SUPPRESS_LOGGING TORCH_LOGS TORCH_WARM_POOL TRITON_CACHE_DIR
        TRITON_CACHE_MANAGER TRITON_DEVICE_PRINT TRITON_DUMP_DIR TRITON_HOME TRITON_INTERPRET
        TRITON_OVERRIDE_DIR TRITON_REDIS_HOST TRITON_REDIS_KEY_FORMAT TRITON_REDIS_PORT
        TRITON_REMOTE_CACHE_BACKEND
        """,
        "Read by torch or Triton themselves",
    ),
)

TABLE: dict[Use, tuple[Row, ...]] = {
    Use.CORE: (*_DEVICE, *_GROUPS, *_COMMUNICATORS, *_OWN),
    Use.SCRIPTS: _SCRIPTS,
    Use.NONE: (*noted_rows.OF_TORCH_NPU, *noted_rows.OF_HCCL),
    Use.OTHERS: _OTHERS,
}


def rows_by_name(*uses: Use) -> dict[str, Row]:
    """Return the row of each variable that has one of these uses."""
    return {name: row for use in uses for row in TABLE[use] for name in row.names.split()}
