"""Works out which rank a process is, which may be needed before any process group says so."""

import multiprocessing

import torch

from npu_async.dropin import environment


class OwnRank:
    """Gives the best answer so far. A process group has the last word."""

    def __init__(self) -> None:
        self._named: int | None = None

    @property
    def is_known(self) -> bool:
        """Whether the program has said which rank it is, so that `current` is no guess."""
        return self._named is not None or torch.distributed.is_initialized()

    def current(self) -> int:
        """Return the rank in the default group, or else the named one, or else the likeliest."""
        if torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        if self._named is not None:
            return self._named
        return environment.likely_rank(multiprocessing.current_process())

    def name(self, rank: int) -> None:
        """Take this rank for as long as there is no process group."""
        self._named = rank


own_rank = OwnRank()
