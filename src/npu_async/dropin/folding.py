"""Finds, within a process of a folded job, the played ranks that have to be real after all.

The job then starts again with those. No file is harmed, since a run by shapes keeps none.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import ask_job
from npu_async.dropin.job_groups import groups_of_the_job
from npu_async.dropin.notes import note
from npu_async.errors import InputError
from npu_async.events.inputs import Collective
from npu_async.events.ranks import ranks_named
from npu_async.settings.fold import Fold, Messages

_FROM_A_ROOT = ("broadcast", "scatter")
_REDUCTIONS = ("all_reduce", "reduce_scatter")
# The first step may have reductions that only set the job up, and tie no ranks later on.
_WATCHED_STEPS = 2
_PLAYED_PEERS = (
    "its messages go to too many ranks to run them all, so played ones answer at once, and the "
    "predicted step has no wait for them"
)


def start_again_on(nodes: int, per_node: int) -> NoReturn:
    """Have the job start again as a folded one, since its launcher has asked for several nodes."""
    _wait_for_the_end(wire.FoldNodes(nodes, per_node))


def start_again(fold: Fold, why: str) -> NoReturn:
    """End all of the job's processes, and have it start again with this fold."""
    _wait_for_the_end(wire.Refold(fold, why))


def give_up(why: str) -> NoReturn:
    """End all of the job's processes, and have the command say why."""
    _wait_for_the_end(wire.Unfoldable(why))


def need_two_healthy_in(group: Sequence[int]) -> None:
    """Return only if real ranks can show whether all of a group use a counter, or just one."""
    why = "one healthy rank cannot show whether all ranks add to a store's counter"
    _refold(lambda fold: fold.with_two_healthy(group), why)


def need_integers_from(source: int, rank: int) -> None:
    """Return only if `source` is real. No stand-in would do for a count, an index or an object."""
    why = f"rank {rank} needs values that only rank {source} has"
    _refold(lambda fold: fold.with_source(source), why)


def need_peers(messages: Messages) -> None:
    """Return only if the peers of these messages are real, or can be played."""
    peers = ranks_named((*messages.targets, *messages.sources))
    why = f"rank {messages.rank} exchanges messages with {peers}"
    _refold(lambda fold: fold.with_messages(messages), why)


class CallWatch:
    """Looks at each HCCL call of a real rank before it is issued."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._reduced_in: dict[str | None, Sequence[int]] = {}  # in this step; the latest is last
        self._steps = 0
        self._used_by_faulty: dict[str | None, Sequence[int]] = {}  # if this rank is faulty

    def before_call(self, call: Collective, group: Sequence[int], rank: int) -> None:
        """Return only if the call can be made with the ranks that are real."""
        places = (*call.peers, call.root or 0)
        if not all(0 <= place < len(group) for place in places):
            return  # The core refuses it.
        if rank in self._fold.faulty and not call.peers and call.group not in self._used_by_faulty:
            self._used_by_faulty[call.group] = group
            if self._steps:  # Until the first step they are gathered, to start again only once.
                why = f"rank {rank} needs a real partner in each group that it may recover in"
                _refold(lambda fold: fold.with_partners([group]), why)
        written = call.outputs or call.inputs
        if call.peers:
            need_peers(_messages_of(call, group, rank))
            peers_are_real = all(self._fold.is_real(group[peer]) for peer in call.peers)
            if self._fold.has_real_chain(rank) and not peers_are_real:
                note(_PLAYED_PEERS)
        elif call.name in _FROM_A_ROOT and any(tensor.is_integer for tensor in written):
            need_integers_from(group[call.root or 0], rank)
        elif call.name.startswith(_REDUCTIONS):
            self._reduced_in.pop(call.group, None)
            self._reduced_in[call.group] = group

    def before_step(self) -> None:
        """Return only if each role has a real rank, and real ones tie faulty ones to the others."""
        groups, self._reduced_in = list(reversed(self._reduced_in.values())), {}
        self._steps += 1
        if self._steps == 1:
            why = "some ranks are in groups of other sizes than any that runs"
            _refold(lambda fold: fold.with_groups(groups_of_the_job), why)
        if self._fold.faulty and self._steps <= _WATCHED_STEPS:
            why = f"a fault on {ranks_named(self._fold.faulty)} holds up others through more ranks"
            own = list(self._used_by_faulty.values())
            _refold(lambda fold: fold.with_ties(groups).with_partners(own), why)


def _messages_of(call: Collective, group: Sequence[int], rank: int) -> Messages:
    peers = [group[peer] for peer in call.peers]
    targets, sources = peers[: len(call.inputs)], peers[len(call.inputs) :]
    received = zip(sources, call.outputs, strict=False)
    of_integers = [source for source, tensor in received if tensor.is_integer]
    return Messages(group, rank, targets, sources, of_integers)


def _refold(change: Callable[[Fold], Fold], why: str) -> None:
    """Have the job start again if the change gives another fold, or end if it gives none."""
    fold = environment.fold()
    assert fold is not None
    try:
        changed = change(fold)
    except InputError as refusal:
        give_up(f"{why}, and {refusal}")
    if changed is not fold:
        start_again(changed, why)


def _wait_for_the_end(request: wire.AboutTheFold) -> NoReturn:
    """Send a request that is answered only by the end of the job's processes."""
    ask_job(request)
    raise AssertionError("the job has gone on")
