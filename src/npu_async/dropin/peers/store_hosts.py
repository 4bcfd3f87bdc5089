"""Opens each store of a folded job on this machine, whichever host the program names.

`import torch` may load this module while the job's modules are half imported, so those are imported
only when they are needed.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.name_lookup import without_dns
from npu_async.errors import InputError
from npu_async.settings.fold import Fold

_TCP_ARGUMENTS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")


class StoreHosts:
    """Changes the address of each store, and the number of ranks that it waits for."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._launchers_ports: set[int] = set()  # at which the program expects its launcher's store

    def install(self) -> None:
        patches.wrap("torch.distributed:TCPStore.__init__", self._on_loopback)
        patches.wrap("torch.distributed:FileStore.__init__", self._for_real_ranks)
        patches.wrap("torch.distributed.rendezvous:_create_c10d_store", self._noting_the_port)

    def _on_loopback(self, connect: Callable[..., None]) -> Callable[..., None]:
        def connect_on_loopback(store: object, *args: Any, **options: Any) -> None:
            from npu_async.dropin.job.connection import LOOPBACK

            names = (*_TCP_ARGUMENTS, "multi_tenant", "master_listen_fd", "use_libuv")
            given = dict(zip(names, args, strict=False), **options)
            asked, taken = _launchers_ports()
            if taken and given.get("port") and given["port"] in (asked, *self._launchers_ports):
                given["port"] = taken
            given.update(host_name=LOOPBACK, world_size=self._real(given.get("world_size")))
            if given.get("is_master") and given.get("master_listen_fd") is None:
                given.update(_socket_if_free(given.get("port"), given.get("use_libuv", True)))
            with without_dns():
                connect(store, **given)

        return connect_on_loopback

    def _for_real_ranks(self, open_file: Callable[..., None]) -> Callable[..., None]:
        def open_for_real_ranks(store: object, file_name: str, world_size: int = -1) -> None:
            open_file(store, file_name, self._real(world_size))

        return open_for_real_ranks

    def _noting_the_port(self, create: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap torch's rendezvous, whose port is the launcher's if that was given none."""

        @functools.wraps(create)
        def note_and_create(host: str, port: int, *args: Any, **options: Any) -> Any:
            has_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if has_launcher and not _launchers_ports()[0]:
                self._launchers_ports.add(port)
            return create(host, port, *args, **options)

        return note_and_create

    def _real(self, world_size: int | None) -> int | None:
        return len(self._fold.real) if world_size == self._fold.world_size else world_size


def refuse_other_nodes() -> None:
    """End a job that is not folded if its launcher has started only one node's ranks of several."""

    def refusing(create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def create_unless_alone(
            host: str, port: int, rank: int, size: int, *args: Any, **options: Any
        ) -> Any:
            local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "")
            is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
            if local.isdecimal() and 0 < int(local) < size and not is_torchrun:
                from npu_async.dropin import folding

                folding.give_up(
                    f"the launcher has started {local} of {size} ranks, and only torchrun's other "
                    f"nodes can be played; give the training script with --nproc {local} --nnodes "
                    f"{size // int(local)}"
                )
            return create(host, port, rank, size, *args, **options)

        return create_unless_alone

    patches.wrap("torch.distributed.rendezvous:_create_c10d_store", refusing)


def _socket_if_free(port: object, use_libuv: bool) -> dict[str, Any]:
    """Return the arguments that give a master a socket on loopback.

    A port that is taken or invalid is left to torch, which shares its server there or raises.
    """
    from npu_async.dropin.store_socket import listening_on_loopback

    if not isinstance(port, int):
        return {}
    try:
        return listening_on_loopback(port, use_libuv)
    except (InputError, OverflowError):
        return {}


def _launchers_ports() -> tuple[int, int]:
    asked, _, taken = os.environ.get(environment.MOVED_PORT, "0:0").partition(":")
    return int(asked), int(taken)
