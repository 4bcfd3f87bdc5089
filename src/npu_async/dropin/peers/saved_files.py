"""Makes a played rank real if a real one loads a file that the played one may have saved.

Of ranks that hold the same state, it is usually the first that saves it for all of them.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.job_groups import groups_of_the_job
from npu_async.errors import InputError
from npu_async.events.ranks import ranks_named
from npu_async.settings.fold import Fold


def watch_saved_files(fold: Fold) -> None:
    """Patch the two functions by which `torch.save` and `torch.load` open their files."""
    patches.wrap("torch.serialization:_open_zipfile_writer", _noting_the_save)
    patches.wrap("torch.serialization:_open_file_like", functools.partial(_finding_savers, fold))


def _sign_of_a_save() -> Path:
    return Path(os.environ[environment.TEMPORARY], "has-saved")


def _noting_the_save(open_writer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(open_writer)
    def note_and_open(file: object) -> Any:
        if isinstance(file, str | os.PathLike):
            _sign_of_a_save().touch()
        return open_writer(file)

    return note_and_open


def _finding_savers(fold: Fold, open_file: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(open_file)
    def open_or_start_again(file: object, mode: str) -> Any:
        try:
            return open_file(file, mode)
        except FileNotFoundError:
            if "r" in mode and _sign_of_a_save().exists():
                _need_savers(fold, environment.rank_id(), file)
            raise

    return open_or_start_again


def _need_savers(fold: Fold, rank: int, file: object) -> None:
    """Have the job start again with the first rank of this one's kind in each of its groups."""
    from npu_async.dropin import folding  # The job's modules may be half imported before now.

    firsts = {
        next(other for other in group if fold.kind_of(other) == fold.kind_of(rank))
        for group in groups_of_the_job
        if rank in group
    }
    savers = sorted(first for first in firsts if not fold.is_real(first))
    if savers:
        why = f"rank {rank} loads {file}, which {ranks_named(savers)} may have had to save"
        with contextlib.suppress(InputError):  # They are too many, so the program gets its error.
            larger = functools.reduce(Fold.with_source, savers, fold)
            folding.start_again(larger, why)
