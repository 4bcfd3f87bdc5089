"""Starts `npu-async`. It lies outside the package so that it runs before the package's imports."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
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
