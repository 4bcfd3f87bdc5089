"""Runs a command apart from the network and from this machine's other processes."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_NAMESPACES = ("--map-current-user", "--keep-caps", "--net", "--pid", "--mount-proc")
# The words to put before a command. With -I, this file's neighbours cannot shadow a module.
ISOLATED = ("unshare", *_NAMESPACES, "--kill-child", sys.executable, "-I", __file__)
_SET_INTERFACE_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = 1


def can_isolate() -> bool:
    """Return whether this machine lets a user make the namespaces."""
    command = ["env", *ISOLATED, "true"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def _bring_up_loopback() -> None:
    """Do what `ip link set lo up` does, since few containers have that program."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


if __name__ == "__main__":
    _bring_up_loopback()
    os.execvp(sys.argv[1], sys.argv[1:])
