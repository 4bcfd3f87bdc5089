"""Lists all that npu_async changes in torch, Python, other libraries and libc, and applies it.

Every Python of a job loads this package as it starts, by its path and without the rest of
`npu_async`. So the package imports only a few modules of the standard library.
"""

from npu_async.patches.applying import assign, call, wrap

__all__ = ["assign", "call", "wrap"]
