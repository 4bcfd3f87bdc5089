"""What the server that forks test jobs imports once. No op may run here."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # as `--nproc` sets it before it imports torch

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import npu_async.cli.main
import npu_async.dropin.launcher.elastic
import npu_async.dropin.launcher.run  # noqa: F401

gc.freeze()
