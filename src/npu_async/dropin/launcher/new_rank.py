"""Starts a script's rank as a new Python, which is the only way to give it its own hash seed."""

import os
import sys
from typing import NoReturn

from npu_async.dropin.job.connection import LOOPBACK
from npu_async.dropin.launcher import hash_seeds
from npu_async.dropin.launcher.preload import preload
from npu_async.dropin.launcher.program import Program
from npu_async.dropin.name_lookup import reach_without_dns

# The working directory leaves the path, where it could shadow a module.
_START = f"""\
import sys
sys.path[:] = filter(None, sys.path)
from _npu_async_command import importing
with importing():
    import torch
    from {__name__} import main
main()
"""


def start(program: Program, hash_seed: int | None) -> NoReturn:
    """Replace this process with a Python that runs the script."""
    if hash_seed is not None:
        os.environ[hash_seeds.VARIABLE] = str(hash_seed)
    Program(("-c", _START, *program.words), is_script=True).execute()


def main() -> NoReturn:
    """Start the script as a forked rank would, so that it finds only another seed."""
    if os.environ[hash_seeds.VARIABLE].isdecimal():
        del os.environ[hash_seeds.VARIABLE]  # or the rank's children would share its seed
    preload(["torch_npu"])
    reach_without_dns(LOOPBACK, int(os.environ["MASTER_PORT"]))
    Program(tuple(sys.argv[1:]), is_script=True).run_as_rank()
