"""Host tensors that go to another process by shapes, as to one that saves in the background."""

import functools
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage

from npu_async.dropin.shapes.storages import mark, values_of
from npu_async.ops.values import Values


def with_mark(storage: UntypedStorage, reduced: tuple[Any, Any]) -> tuple[Any, Any]:
    """Return a storage's reduction for pickle, such that the receiver knows what it lacks."""
    rebuild, arguments = reduced
    if (values := values_of(storage)) is Values.KNOWN:
        return reduced
    return functools.partial(_rebuild_marked, rebuild, values), arguments


def _rebuild_marked(rebuild: Callable[..., Any], values: Values, *arguments: object) -> Any:
    storage = rebuild(*arguments)
    mark(storage, values)
    return storage
