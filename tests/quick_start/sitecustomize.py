"""Keeps what `import torch` makes from the garbage collector, in the new Pythons of a test's job.

The collector would walk it again and again, above all at exit, which costs each process a second.
A rank that `--nproc` has forked is spared that in the same way.
"""

import gc
import sys


def freeze_while_torch_loads(phase, _):
    if (torch := sys.modules.get("torch")) is None or phase != "start":
        return
    if getattr(torch.__spec__, "_initializing", False):
        gc.freeze()
    else:
        gc.callbacks.remove(freeze_while_torch_loads)


gc.callbacks.append(freeze_while_torch_loads)
