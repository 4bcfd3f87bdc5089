"""The options of CANN's own counters. They are accepted, and nothing is collected for them."""

from dataclasses import dataclass

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


class ProfilerLevel:
    Level0, Level1, Level2, Level_none = "Level0", "Level1", "Level2", "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    Db, Text = "db", "text"


class HostSystem:
    CPU, MEM, DISK, NETWORK, OSRT, NUMA = "cpu", "mem", "disk", "network", "osrt", "numa"


def _values(choices: type) -> set[str]:
    return {value for name, value in vars(choices).items() if not name.startswith("_")}


def supported_profiler_level() -> set[str]:
    return _values(ProfilerLevel)


def supported_ai_core_metrics() -> set[str]:
    return _values(AiCMetrics)


def supported_export_type() -> set[str]:
    return _values(ExportType)


@dataclass
class _ExperimentalConfig:
    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False
