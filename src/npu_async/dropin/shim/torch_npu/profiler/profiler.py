"""Records with torch's profiler, and writes the trace where torch_npu's does."""

import json
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from torch import profiler as torch_profiler
from torch.profiler.profiler import profile as _TorchProfile  # transfer_to_npu leaves these
from torch.profiler.profiler import schedule as _torch_schedule

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)
Schedule = Callable[[int], torch_profiler.ProfilerAction]


class ProfilerActivity:
    CPU = torch_profiler.ProfilerActivity.CPU
    NPU = torch_profiler.ProfilerActivity.PrivateUse1


def supported_activities() -> set[object]:
    return {ProfilerActivity.CPU, ProfilerActivity.NPU}


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Schedule:
    """Return torch's schedule, after raising the counts that are too low, as upstream does."""
    counts = {"wait": wait, "warmup": warmup, "repeat": repeat, "skip_first": skip_first}
    counts = {name: max(count, 0) for name, count in counts.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's advice on warming CUDA up
        return _torch_schedule(**counts, active=max(active, 1), skip_first_wait=skip_first_wait)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[["profile"], None]:
    """Return a function that writes each trace into a folder named as torch_npu's are."""

    def write(profiler: profile) -> None:
        work = os.environ.get("ASCEND_WORK_PATH")
        root = Path(dir_name or (Path(work, "profiling_data") if work else "."))
        moment = f"{datetime.now():%Y%m%d%H%M%S%f}"[:-3]
        run = f"{worker_name or socket.gethostname()}_{os.getpid()}_{moment}_ascend_pt"
        profiler.export_chrome_trace(root / run / "ASCEND_PROFILER_OUTPUT" / "trace_view.json")

    return write


class profile:
    """Wraps torch's profiler, and offers only the methods that exist on hardware."""

    def __init__(
        self,
        *,
        activities: Iterable[object] | None = None,
        schedule: Schedule | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: object = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        self.metadata: dict[str, Any] = {}
        self._trace: list[Any] | None = None
        self._on_trace_ready = on_trace_ready
        self._profile = _TorchProfile(
            activities=[ProfilerActivity.CPU],  # the device's ops run there too
            schedule=schedule,
            on_trace_ready=self._collect,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack or with_modules,
            with_flops=with_flops,
            execution_trace_observer=execution_trace_observer,
        )

    @property
    def step_num(self) -> int:
        return int(self._profile.step_num)

    @property
    def current_action(self) -> torch_profiler.ProfilerAction:
        return self._profile.current_action

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()

    def step(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.step()

    def add_metadata(self, key: str, value: str) -> None:
        self.metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self.metadata[key] = json.loads(value)

    def export_chrome_trace(self, output_path: str | Path) -> None:
        if self._trace is None:
            warnings.warn("Invalid profiling path: nothing has been recorded.", stacklevel=2)
            return
        Path(output_path).parent.mkdir(parents=True, exist_ok=True)
        Path(output_path).write_text(json.dumps(self._trace))

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        self._profile.export_stacks(output_path)

    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        self._profile.export_memory_timeline(output_path, "cpu")

    def _collect(self, recorded: _TorchProfile) -> None:
        """Keep the trace, since torch writes it only once and torch_npu whenever it is asked."""
        with tempfile.TemporaryDirectory() as folder:
            recorded.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            self._trace = json.loads(Path(path).read_bytes())["traceEvents"]
        if self._on_trace_ready is not None:
            self._on_trace_ready(self)
