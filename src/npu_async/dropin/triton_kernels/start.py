"""Steps in once triton-ascend is imported, and not before, since that takes a second."""

import functools
import importlib.metadata
from collections.abc import Callable

from npu_async import patches


def has_triton_for_ascend() -> bool:
    """Return whether the Triton that is installed is Ascend's. No other can use an NPU."""
    return any(importlib.metadata.distributions(name="triton-ascend"))


def serve_triton() -> None:
    """Give Triton a driver for the emulated device, and a compiler whose kernels run on it."""
    patches.call("wrapt:register_post_import_hook", _take_over, "triton")
    patches.wrap("torch.utils._triton:has_triton", _finding_triton, lazily=True)


def _take_over(_triton: object) -> None:
    if has_triton_for_ascend():
        from npu_async.dropin.triton_kernels import driver, launch

        patches.call("triton.backends:backends.update", ascend=driver.BACKEND)
        patches.assign("triton.compiler:compile", launch.compile_kernel)


def _finding_triton(has_triton: Callable[[], bool]) -> Callable[[], bool]:
    """Wrap torch's test of whether its compiler should know Triton's kernels when it meets one."""
    return functools.cache(lambda: has_triton_for_ascend() or has_triton())
