"""Machines for tests: network namespaces with no way out, or loopback where none can be made."""

import contextlib
import functools
import os
import secrets
import shutil
import socket
import subprocess
from dataclasses import dataclass, replace

# Every node of a test inherits it.
os.environ.setdefault("NPU_ASYNC_SECRET", secrets.token_hex(16))


@dataclass
class Node:
    enter: tuple[str, ...] = ()  # goes before a command
    address: str = "127.0.0.1"
    interface: str = "lo"
    network: str | None = None  # the file of its network namespace
    is_apart: bool = False

    def apart(self, hiding=None):
        """Return this node with its own process ids and shared memory, and with `hiding` empty."""
        if not self.enter:
            return self
        mounts = 'for path in /dev/shm ${0:+"$0"}; do mount -t tmpfs none "$path"; done; exec "$@"'
        alone = ("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", mounts)
        return replace(self, enter=(*self.enter, *alone, str(hiding or "")), is_apart=True)

    def run(self, command):
        subprocess.run([*self.enter, *command.split()], check=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def can_make_namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    trial = "unshare --net --pid --fork --mount-proc ip link add name one type veth peer name two"
    return subprocess.run(trial.split(), capture_output=True, check=False).returncode == 0


@contextlib.contextmanager
def _namespace():
    """Make a network namespace, and yield its holder's process id and its node.

    It lasts as long as a process that waits on this one's pipe, so none is ever left behind.
    """
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        network = f"/proc/{holder.pid}/ns/net"
        yield holder.pid, Node(("nsenter", f"--net={network}"), network=network)


@contextlib.contextmanager
def one_node():
    """Yield a node that has only loopback."""
    if not can_make_namespaces():
        yield Node()
        return
    with _namespace() as (_, node):
        yield node


@contextlib.contextmanager
def two_nodes():
    """Yield two nodes that can reach each other and nothing else."""
    if not can_make_namespaces():
        yield Node(), Node()
        return
    with _namespace() as (_, first), _namespace() as (pid, second):
        first.run(f"ip link add name wire type veth peer name wire netns {pid}")
        for number, node in enumerate((first, second), 1):
            node.address, node.interface = f"10.0.0.{number}", "wire"
            node.run(f"ip address add {node.address}/24 dev wire")
            node.run("ip link set wire up")
        yield first, second
