"""Imports torch once, and then forks a process for each request from `forked.py`.

No op may run here, since a fork would lack the threads that it starts.
"""

import contextlib
import ctypes
import json
import os
import runpy
import socket
import sys
import tempfile

from npu_async.dropin.launcher import preload

PRELOADED = """
    pytest torch._dynamo npu_async.cli.main npu_async.cli.hosting npu_async.cli.comparison
    npu_async.dropin.launcher.elastic anyio._backends._asyncio numpy.ma
    torch.utils.flop_counter wrapt
""".split()
LARGEST_REQUEST = 1 << 20


def fork_for_each_request():
    """Take requests from standard input. Return only in a fork, with its request and pipes."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            message, pipes, _, _ = socket.recv_fds(requests, LARGEST_REQUEST, 3)
            if not message:
                os._exit(0)
            if not os.fork():
                return json.loads(message), pipes
            for pipe in pipes:
                os.close(pipe)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


def fork_and_report(stdout, stderr, reports):
    """Return in a fork that has this output. Its parent reports its id, and then its status."""
    if pid := os.fork():
        try:
            os.close(stdout)
            os.close(stderr)
            os.write(reports, b"%d\n" % pid)
            os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.close(reports)
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)


def enter_network(namespace):
    with open(namespace) as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def be_python(words, env, folder, network):
    """Do what `python SCRIPT ...` or `python -m MODULE ...` would."""
    if network:
        enter_network(network)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    is_a_module = words[0] == "-m"
    sys.argv[:] = words[1:] if is_a_module else words
    first = folder if is_a_module else os.path.dirname(os.path.realpath(words[0]))
    sys.path[:1] = first, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if is_a_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def main():
    preload.preload(PRELOADED)
    request, pipes = fork_for_each_request()
    fork_and_report(*pipes)
    try:
        be_python(**request)
    finally:
        preload.skip_teardown_of_preloaded()


if __name__ == "__main__":
    main()
