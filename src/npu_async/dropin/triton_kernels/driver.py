"""triton-ascend's driver, less the parts that it builds against CANN."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from triton.backends import backends
from triton.backends.ascend.driver import NPUDriver, NPUUtils

from npu_async.dropin import environment


class _Utils(NPUUtils):  # type: ignore[misc]
    def __init__(self) -> None:
        """Leave out the build of the module that would ask CANN's runtime."""

    def get_arch(self) -> str:
        return environment.chip().name

    def get_aicore_num(self) -> int:
        return environment.chip().cube_cores


class _Driver(NPUDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        self.utils = _Utils()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _run_once


def _run_once(launch: Callable[[], object], quantiles: Sequence[float], **_: Any) -> list[float]:
    """Give each candidate of an autotuner the same time, so that the first that compiles wins.

    The interpreter's times say nothing of the device's, and runs would not repeat.
    """
    launch()
    return [1.0] * len(quantiles)


BACKEND = dataclasses.replace(backends["ascend"], driver=_Driver)
