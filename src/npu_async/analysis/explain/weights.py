"""Whether a script's weights came out right: its replicas agree, and no damage was kept."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from npu_async.analysis.explain.ranks import at
from npu_async.analysis.explain.result import Finding, ranks_named
from npu_async.events.inputs import DamageKept, Weights

_RESULTS = {"weights": "the final weights", "checkpoint": "a checkpoint"}


class _Split(NamedTuple):
    optimizer: str
    key: str
    odd: list[int]
    others: list[int]


class WeightsCheck:
    def __init__(self) -> None:
        self.advice: list[str] = []
        self._before: defaultdict[str, dict[int, dict[int, Weights]]]  # by optimizer, rank, step
        self._before = defaultdict(dict)
        self._names: dict[tuple[str, int], tuple[str, ...]] = {}
        self._resumed: dict[tuple[str, int], Weights] = {}
        self._lasts: dict[tuple[str, int], Weights] = {}
        self._ends: dict[tuple[str, int], Weights] = {}
        self._kept: dict[tuple[int, str, str], DamageKept] = {}

    def see(self, rank: int, event: Weights | DamageKept) -> None:
        if isinstance(event, DamageKept):
            self._kept.setdefault((rank, event.tensor, event.result), event)
            return
        place = event.optimizer, rank
        steps = self._before[event.optimizer].setdefault(rank, {})
        self._names[place] = self._names.get(place) or event.names
        if event.moment == "end":
            self._ends[place] = event
        elif event.moment == "last":
            self._lasts[place] = event
        elif event.moment == "step" and all(e.attempt == event.attempt for e in steps.values()):
            steps[event.step] = event
        elif event.moment == "resumed" or event.step == 1:
            self._resumed[place] = event

    def findings(self, incidents: list[Finding]) -> list[Finding]:
        """Of replicas that split evenly, those of the incidents' culprits count as wrong."""
        found, faulty = [], {rank for each in incidents for rank in each.culprits}
        for (rank, *_), kept in self._kept.items():
            if kept.is_certain or not self._has_twin(rank):
                where = _RESULTS.get(kept.result, kept.result) + at(kept.source)
                text = f"the damage to {kept.tensor} on rank {rank} reached {where}"
                sources = list(filter(None, [kept.source]))
                found.append(Finding("corrupted", [rank], kept.t_ns, text, sources=sources))
                advice = f"on rank {rank}, {kept.tensor} was not overwritten with good data"
                self.advice += [advice] * (advice not in self.advice)
        at_end = self._splits(self._ends, faulty) if incidents else ()
        if splits := [each for each in at_end if not self._trained_alike(each)]:
            first = splits[0]
            more = f", as do {len(splits) - 1} more tensors" * (len(splits) > 1)
            text = f"replicas that agreed before the fault do not at the end: {self._words(first)}"
            t_ns = self._ends[first.optimizer, first.odd[0]].t_ns
            found.append(Finding("corrupted", first.odd, t_ns, text + more))
            self.advice = self.advice or [self._missed_repair(first, faulty)]
        return found

    def _trained_alike(self, split: _Split) -> bool:
        """Then the program itself changed them afterwards, as by loading its best weights."""
        lasts = [self._lasts.get((split.optimizer, rank)) for rank in (*split.odd, *split.others)]
        index = split.key.partition(".")[0]
        own = [
            last and {key: n for key, n in last.checksums.items() if key.partition(".")[0] == index}
            for last in lasts
        ]
        return all(each and each == own[0] for each in own)

    def _missed_repair(self, final: _Split, faulty: Container[int]) -> str:
        splits = list(self._splits(self._resumed, faulty, with_all_state=True))
        if not splits:
            return (
                f"on {ranks_named(final.odd)}, a repair was missed: restore the weights and the "
                "optimizer's state from one replica, and go on reducing every gradient"
            )
        split = next((each for each in splits if "." not in each.key), splits[0])
        what = "the optimizer's state was" if "." in split.key else "the weights were"
        return (
            f"on {ranks_named(split.odd)}, {what} not restored from a replica: as training "
            f"resumed, {self._words(split)}"
        )

    def _words(self, split: _Split) -> str:
        index, dot, state = split.key.partition(".")
        names = dict(enumerate(self._names[split.optimizer, split.odd[0]]))
        name = names.get(int(index) if index.isdigit() else -1, f"parameter {index}") + dot + state
        return (
            f"{name} on {ranks_named(split.odd)} differs from that on {ranks_named(split.others)}"
        )

    def _has_twin(self, rank: int) -> bool:
        ends = [each for (_, own), each in self._ends.items() if own == rank]
        return bool(ends) and all(
            any(
                other != rank and (name, theirs.checksums) == (end.optimizer, end.checksums)
                for (name, other), theirs in self._ends.items()
            )
            for end in ends
        )

    def _splits(
        self,
        later: dict[tuple[str, int], Weights],
        faulty: Container[int],
        with_all_state: bool = False,
    ) -> Iterator[_Split]:
        for optimizer in self._before:
            now = {
                rank: each.checksums for (name, rank), each in later.items() if name == optimizer
            }
            keys = dict.fromkeys(key for sums in now.values() for key in sums)
            for key in (key for key in keys if not key.endswith(".grad")):
                known_by = key.partition(".")[0] if with_all_state else key
                for replicas in self._replicas(optimizer, known_by):
                    sides: defaultdict[int | None, list[int]] = defaultdict(list)
                    for rank in filter(now.__contains__, replicas):
                        sides[now[rank].get(key)].append(rank)
                    if len(sides) > 1:
                        *odd, right = sorted(
                            sides.values(),
                            key=lambda ranks: (
                                len(ranks),
                                not any(r in faulty for r in ranks),
                                -ranks[0],
                            ),
                        )
                        yield _Split(
                            optimizer, key, sorted(r for ranks in odd for r in ranks), right
                        )

    def _replicas(self, optimizer: str, key: str) -> Iterator[list[int]]:
        """Shards can start alike. Replicas have also changed alike, or got the same gradient."""
        ranks = {rank: steps for rank, steps in self._before[optimizer].items() if steps}
        common = sorted(set.intersection(*map(set, ranks.values()))) if ranks else []
        alike: defaultdict[tuple[int | None, ...], list[int]] = defaultdict(list)
        for rank, steps in sorted(ranks.items()):
            alike[tuple(steps[step].checksums.get(key) for step in common)].append(rank)
        for history, members in alike.items() if common else ():
            gradients = {ranks[rank][common[0]].checksums.get(f"{key}.grad") for rank in members}
            is_moved_alike = len(gradients) == 1 and all(gradients)
            if history[-1] and (len(set(history)) > 1 or is_moved_alike):
                yield members
