"""Connects only the real ranks of a folded job's gloo groups, and has their calls played.

`import torch` may load this module while the job's modules are half imported, so those are imported
only when they are needed.
"""

import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from npu_async import patches
from npu_async.dropin import environment, notes
from npu_async.dropin.job_groups import groups_of_the_job
from npu_async.settings.fold import Fold

_HOST = torch.device("cpu")


class _Making(threading.local):
    ranks: Sequence[int] = ()  # of the group that this thread is making


class GlooGroups:
    """Knows the ranks of each process group, and of the store that torch has made for it."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._making = _Making()
        self._ranks = weakref.WeakKeyDictionary[object, Sequence[int]]()
        self._kernels: torch.library.Library | None = None

    def install(self) -> None:
        helper = "torch.distributed.distributed_c10d:_new_process_group_helper"
        patches.wrap(helper, self._noting_ranks)
        patches.wrap("torch.distributed:ProcessGroupGloo.__init__", self._of_real_ranks)

    def ranks_of(self, store: dist.Store) -> Sequence[int]:
        """Return the ranks that share a store, which are all unless it is a process group's."""
        while store not in self._ranks and isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return self._ranks.get(store, range(self._fold.world_size))

    def _noting_ranks(self, make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_and_note(size: int, place: int, ranks: list[int], *args: Any, **more: Any) -> Any:
            members = tuple(ranks or range(size))
            if size == 1 and not ranks:  # A world of one is this rank, whichever it is.
                rank = environment.rank_id()
                members = (rank if self._fold.is_real(rank) else 0,)
            self._making.ranks = members
            groups_of_the_job.append(members)
            try:
                group, store = make(size, place, ranks, *args, **more)
            finally:
                self._making.ranks = ()
            if store is not None:
                self._ranks[group] = self._ranks[store] = members
            return group, store

        return make_and_note

    def _of_real_ranks(self, connect: Callable[..., None]) -> Callable[..., None]:
        def connect_real_ranks(gloo: object, *args: Any, **options: Any) -> None:
            if ranks := self._making.ranks:
                store, place, _size, *rest = args
                real = self._fold.real_in(ranks)
                if ranks[place] not in real:
                    _give_up(
                        f"a process joins a gloo group as rank {ranks[place]}, which is played; "
                        "in a job with played ranks each process has to use its own RANK"
                    )
                args = (store, real.index(ranks[place]), len(real), *rest)
                if self._fold.has_played_ranks:
                    self._replace_kernels()
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # The program may have named its cluster's.
            connect(gloo, *args, **options)

        return connect_real_ranks

    def _replace_kernels(self) -> None:
        if self._kernels is not None:
            return
        from npu_async.dropin.peers.gloo_calls import KERNELS

        self._kernels = torch.library.Library("c10d", "IMPL")
        for name, call in KERNELS.items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a kernel that replaces another
                self._kernels.impl(name, self._as_kernel(name, call), "CPU")

    def _as_kernel(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a call to its op's schema, which differs between versions of torch."""
        formals = getattr(torch.ops.c10d, name).default._schema.arguments
        wanted = inspect.signature(call).parameters

        def kernel(*args: Any) -> Any:
            given = {formal.name: formal.default_value for formal in formals}
            given.update(zip(tuple(given), args, strict=False))
            group = self._played(dist.ProcessGroup.unbox(given["process_group"]))
            for peer in given.keys() & {"root_rank", "dst", "src"}:
                if not 0 <= given[peer] < len(group.ranks):
                    raise RuntimeError(f"ProcessGroupGloo: invalid rank: {given[peer]}")
            result = call(group, **{key: given[key] for key in given if key in wanted})
            if isinstance(result, tuple):
                return result[0], result[1].boxed()
            return None if result is None else result.boxed()

        return kernel

    def _played(self, group: dist.ProcessGroup) -> Any:
        from npu_async.dropin.peers.gloo_group import PlayedGroup

        try:
            backend = group._get_backend(_HOST)
        except RuntimeError:
            notes.note_missing_backend(_HOST.type)
            raise
        if group not in self._ranks or backend.name() != "gloo":
            _give_up(
                f"the program uses a {backend.name()} group on the host in which ranks cannot be "
                "played; only gloo groups from init_process_group and new_group can"
            )
        return PlayedGroup(self._fold, self._ranks[group], group.rank(), backend)


def _give_up(why: str) -> None:
    from npu_async.dropin import folding

    folding.give_up(why)
