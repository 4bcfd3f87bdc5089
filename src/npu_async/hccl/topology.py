"""Where ranks sit, and how a group of them is spread over servers and super pods."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from npu_async.errors import InputError
from npu_async.events.base import Placement, RunSettings
from npu_async.settings.chips import Chip, find_chip
from npu_async.settings.fold import Fold
from npu_async.settings.limits import MAX_RANKS
from npu_async.settings.visible import visible_devices

Ranks = range | tuple[int, ...]  # ascending
_SERVERS_PER_POD = 48


@dataclass(frozen=True, slots=True)
class Spread:
    """Says how a group's ranks are spread over servers and super pods."""

    ranks_per_server: int  # at most
    cards_per_server: int  # at most
    servers_per_pod: int  # at most
    pods: int
    servers: int
    even: bool  # whether every server has as many ranks


class Topology:
    """Places each rank on a device of a server in a pod, by a rank table or else in order."""

    def __init__(
        self,
        ranks: int,
        chip: Chip,
        mask: str | None,
        table: Placement | None,
        fold: Fold | None = None,
    ) -> None:
        self.chip = chip
        self.fold = fold
        self.visible, self.mask_problem = visible_devices(mask, chip.devices_per_server)
        if not self.visible:
            raise InputError(
                f"ASCEND_RT_VISIBLE_DEVICES={mask!r} leaves no device visible: {self.mask_problem}"
            )
        if table is not None and not (
            len(table.devices) == len(table.servers) == len(table.pods) == ranks
            and set(table.devices) <= set(self.visible)
        ):
            raise InputError("the rank table does not fit the ranks and the visible devices")
        self.placement = table or self._fill_servers(ranks)
        self._spreads: dict[Ranks, Spread] = {}

    def place(self, nodes: Mapping[int, str]) -> None:
        """Make each node a server, given the nodes from which real processes have connected.

        A folded job's servers are known beforehand, also those that have only played ranks.
        """
        if nodes and self.fold is None:
            servers = list(self.placement.servers)
            for rank, node in nodes.items():
                servers[rank] = MAX_RANKS + zlib.crc32(node.encode())  # the same in every process
            self.placement = msgspec.structs.replace(self.placement, servers=tuple(servers))
            self._spreads.clear()

    def is_played(self, rank: int) -> bool:
        """Return whether a rank has no process, and so is never waited for."""
        return self.fold is not None and not self.fold.is_real(rank)

    def real_in(self, ranks: Ranks) -> Ranks:
        """Return those of the ranks that are not played."""
        return ranks if self.fold is None else self.fold.real_in(ranks)

    def is_alone_in(self, ranks: Ranks) -> bool:
        """Return whether the job is folded, and only one of these ranks is real."""
        return self.fold is not None and self.fold.has_one_real_in(ranks)

    def device_index(self, rank: int) -> int:
        """Return a rank's logical device: its position among the visible devices."""
        return self.visible.index(self.placement.devices[rank])

    def card_of(self, rank: int) -> tuple[int, int]:
        """Return a rank's server, and its card there. An A3 card has two dies, each a device."""
        dies = 2 if self.chip.family == "A3" else 1
        return self.placement.servers[rank], self.placement.devices[rank] // dies

    def server_mates(self, rank: int, among: Ranks) -> tuple[int, ...]:
        """Return those of `among` that are on the rank's server."""
        servers = self.placement.servers
        return tuple(other for other in among if servers[other] == servers[rank])

    def spread(self, ranks: Ranks) -> Spread:
        if ranks not in self._spreads:
            place = self.placement
            per_server = Counter((place.pods[rank], place.servers[rank]) for rank in ranks)
            per_pod = Counter(pod for pod, _ in per_server)
            cards = Counter(server for server, _ in set(map(self.card_of, ranks)))
            self._spreads[ranks] = Spread(
                ranks_per_server=max(per_server.values()),
                cards_per_server=max(cards.values()),
                servers_per_pod=max(per_pod.values()),
                pods=len(per_pod),
                servers=len(per_server),
                even=len(set(per_server.values())) == 1,
            )
        return self._spreads[ranks]

    def _fill_servers(self, ranks: int) -> Placement:
        """Return the placement that fills each server's visible devices in rank order."""
        width = len(self.visible)
        per_server = width if self.fold is None else self.fold.per_node
        servers = tuple(rank // per_server for rank in range(ranks))
        has_pods = self.chip.family == "A3"
        return Placement(
            devices=tuple(self.visible[rank % per_server % width] for rank in range(ranks)),
            servers=servers,
            pods=tuple(server // _SERVERS_PER_POD if has_pods else 0 for server in servers),
        )


def open_ended(run: RunSettings) -> Topology:
    """Return the topology of a job of real processes, whose size is known only as they arrive."""
    chip = find_chip(run.chip)
    chip = replace(chip, devices_per_server=run.devices or chip.devices_per_server)
    return Topology(MAX_RANKS, chip, None, None, run.fold)
