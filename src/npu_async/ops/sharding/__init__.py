"""How ops take DTensors.

This module is quick to import. The others import DTensor, and so wait for a program that has.
"""

import sys
from typing import Any

from npu_async.ops.kernel import listed

DTENSOR_MODULE = "torch.distributed.tensor"


def has_dtensors(*values: Any) -> bool:
    """Return whether one of the values is a DTensor, or a list that holds one."""
    dtensor = getattr(sys.modules.get(DTENSOR_MODULE), "DTensor", None)
    return dtensor is not None and any(isinstance(value, dtensor) for value in listed(values))
