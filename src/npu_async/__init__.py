"""An asyncio emulator of the Ascend NPU runtime. These names and `testing` are the public API."""

import importlib
from typing import TYPE_CHECKING

from npu_async.analysis.explain import Explanation, explain
from npu_async.engine.loop import new_event_loop
from npu_async.errors import InputError, RankDeadError, RunError, StuckError
from npu_async.events.base import Event as LogEvent
from npu_async.events.log import EventLog, read_log
from npu_async.faults.fault import Fault
from npu_async.faults.scenario import load_scenario
from npu_async.runtime.api.entry import run

if TYPE_CHECKING:
    from npu_async import ops
    from npu_async.analysis.replay import ReplayResult, replay
    from npu_async.device.formats import Format
    from npu_async.dropin.install import install
    from npu_async.hccl.flight_recorder import DebugInfoWriter
    from npu_async.runtime.api.cluster import Cluster
    from npu_async.runtime.api.device import Device
    from npu_async.runtime.api.device_manager import DeviceManager
    from npu_async.runtime.api.group import Group, Work
    from npu_async.runtime.api.rank import Rank
    from npu_async.runtime.api.rpc import Rpc, RRef
    from npu_async.runtime.api.sharing import ShareHandle
    from npu_async.runtime.api.stream import Event, Launch, Stream

__all__ = [
    "Cluster",
    "DebugInfoWriter",
    "Device",
    "DeviceManager",
    "Event",
    "EventLog",
    "Explanation",
    "Fault",
    "Format",
    "Group",
    "InputError",
    "Launch",
    "LogEvent",
    "RRef",
    "Rank",
    "RankDeadError",
    "ReplayResult",
    "Rpc",
    "RunError",
    "ShareHandle",
    "Stream",
    "StuckError",
    "Work",
    "explain",
    "install",
    "load_scenario",
    "new_event_loop",
    "ops",
    "read_log",
    "replay",
    "run",
]

# These import torch, which takes seconds, so they are loaded on first use.
_NEEDING_TORCH = {
    "Cluster": "runtime.api.cluster",
    "DebugInfoWriter": "hccl.flight_recorder",
    "Device": "runtime.api.device",
    "DeviceManager": "runtime.api.device_manager",
    "Event": "runtime.api.stream",
    "Format": "device.formats",
    "Group": "runtime.api.group",
    "Launch": "runtime.api.stream",
    "RRef": "runtime.api.rpc",
    "Rank": "runtime.api.rank",
    "ReplayResult": "analysis.replay",
    "Rpc": "runtime.api.rpc",
    "ShareHandle": "runtime.api.sharing",
    "Stream": "runtime.api.stream",
    "Work": "runtime.api.group",
    "install": "dropin.install",
    "ops": "ops",
    "replay": "analysis.replay",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module("torch")  # first: within a job it imports parts of this package
        module = importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}")
        value = globals()[name] = module if name == "ops" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
