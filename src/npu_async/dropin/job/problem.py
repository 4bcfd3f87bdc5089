"""What becomes of an error on the coordinator's thread."""

import traceback
from collections.abc import Callable
from pathlib import Path

from npu_async.errors import InputError


class FirstProblem:
    """Keeps the words for the first error, which ends the job with status 2.

    The coordinator goes on serving meanwhile, so that the launcher can end the processes.
    """

    def __init__(self, log: Path | None, on_problem: Callable[[], None]) -> None:
        self.text: str | None = None
        self._log = log
        self._on_problem = on_problem

    def guard(self, action: Callable[..., None], *args: object) -> None:
        """Call the action, and note what it raises."""
        try:
            action(*args)
        except Exception as error:
            self.note(error)

    def note(self, error: BaseException | None) -> None:
        if self.text is not None:
            return
        if isinstance(error, OSError) and error.filename is not None:
            self.text = f"cannot write the log {self._log}: {error.strerror}"
        elif isinstance(error, InputError):
            self.text = str(error)
        else:
            lines = "".join(traceback.format_exception(error))
            self.text = f"the job's coordinator failed:\n{lines}"
        self._on_problem()
