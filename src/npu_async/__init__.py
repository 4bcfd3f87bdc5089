"""An asyncio emulator of the Ascend NPU runtime. These names and `testing` are the public API."""

import importlib
import os
from typing import TYPE_CHECKING

from npu_async import autoload as _autoload
from npu_async import compat as _compat
from npu_async.analysis.explain import Explanation, explain
from npu_async.api.entry import run
from npu_async.engine.loop import new_event_loop
from npu_async.errors import InputError, RankDeadError, RunError, StuckError
from npu_async.events.base import Event as LogEvent
from npu_async.events.log import EventLog, read_log
from npu_async.faults.fault import Fault
from npu_async.faults.scenario import load_scenario

if TYPE_CHECKING:
    from npu_async import ops
    from npu_async.analysis.replay import ReplayResult, replay
    from npu_async.api.cluster import Cluster
    from npu_async.api.device import Device
    from npu_async.api.device_manager import DeviceManager
    from npu_async.api.group import Group, Work
    from npu_async.api.rank import Rank
    from npu_async.api.rpc import Rpc, RRef
    from npu_async.api.sharing import ShareHandle
    from npu_async.api.stream import Event, Launch, Stream
    from npu_async.device.formats import Format
    from npu_async.dropin.install import install
    from npu_async.hccl.flight_recorder import DebugInfoWriter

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
    "Cluster": "api.cluster",
    "DebugInfoWriter": "hccl.flight_recorder",
    "Device": "api.device",
    "DeviceManager": "api.device_manager",
    "Event": "api.stream",
    "Format": "device.formats",
    "Group": "api.group",
    "Launch": "api.stream",
    "RRef": "api.rpc",
    "Rank": "api.rank",
    "ReplayResult": "analysis.replay",
    "Rpc": "api.rpc",
    "ShareHandle": "api.sharing",
    "Stream": "api.stream",
    "Work": "api.group",
    "install": "dropin.install",
    "ops": "ops",
    "replay": "analysis.replay",
}

if "ASCEND_HOME_PATH" not in os.environ:  # with no CANN, the program cannot want the real one
    _autoload.hold_back()

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _autoload.hold_back()
        importlib.import_module("torch")  # first: within a job it imports parts of this package
        _compat.check_torch()
        module = importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}")
        value = module if name == "ops" else getattr(module, name)
        globals()[name] = value  # later uses then find it without this function
        return value

    def __dir__() -> list[str]:
        return __all__
