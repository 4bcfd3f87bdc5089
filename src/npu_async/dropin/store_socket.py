"""Gives a `TCPStore`'s master a socket on loopback, since its own would be on every interface."""

from typing import Any

from npu_async.compat import libuv_takes_a_socket
from npu_async.dropin.job.connection import LOOPBACK, Address, listen


def listening_on_loopback(port: int, use_libuv: bool = True) -> dict[str, Any]:
    """Listen at a port, or with 0 at a free one, and return the store's arguments for that."""
    listener, address = listen(Address(LOOPBACK, port))
    return {
        "port": address.port,
        "master_listen_fd": listener.detach(),
        "use_libuv": use_libuv and libuv_takes_a_socket(),
    }
