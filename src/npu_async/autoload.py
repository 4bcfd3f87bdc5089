"""Keeps `import torch` from loading a real torch_npu, which fails where there is no CANN."""

import importlib
import importlib.util
import os
import sys

JOB = "NPU_ASYNC_JOB"
_VARIABLE = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_HELD_BACK = "npu_async"  # torch loads backends only for "1". A user's own value is left alone


def hold_back() -> None:
    """In a job the torch_npu on the path is the emulated one, and has to load."""
    is_open = "torch" not in sys.modules and JOB not in os.environ
    if is_open and importlib.util.find_spec("torch_npu") is not None:
        os.environ.setdefault(_VARIABLE, _HELD_BACK)


def hold_back_without_cann() -> None:
    """There `import torch` could only fail, so this spoils nothing for the program."""
    if "ASCEND_HOME_PATH" not in os.environ:
        hold_back()


def release() -> None:
    if os.environ.get(_VARIABLE) == _HELD_BACK:
        del os.environ[_VARIABLE]


def import_torch() -> None:
    """Before any module of the package that uses it: within a job, it imports some of those."""
    was_set = _VARIABLE in os.environ
    hold_back()
    try:
        importlib.import_module("torch")
    finally:
        if not was_set:
            release()
