"""Starts `npu-async`. It lies outside the package so that it runs before the package's imports."""

import contextlib
import gc
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Give the context in which the command imports its own modules, and torch."""
    with _ending_on_ctrl_c(), kept_for_good():
        yield


@contextlib.contextmanager
def kept_for_good() -> Iterator[None]:
    """Keep the garbage collector from all that exists by the end of the block.

    Modules are never garbage, and walking torch's takes a third of a short process's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """Lets Ctrl-C end the process at once, as there is nothing to clean up yet.

    A KeyboardInterrupt inside an import can be swallowed, become an ImportError, or abort torch.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # as in a background job
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def main() -> None:
    with importing():
        from npu_async.cli.main import main as run_command
    run_command()
