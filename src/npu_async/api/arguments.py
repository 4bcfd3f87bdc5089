"""The arguments of a launched function, of an op within it, or of a remote call."""

from collections.abc import Callable, Iterator
from typing import Any


class ByReference:
    """A base for objects that RPC passes as they are, without a copy."""


def items_in(*values: object) -> Iterator[object]:
    """Yield the arguments themselves, and the items of those that are lists."""
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to an argument, or to its items if it is a list or a tuple.

    A list is rebuilt only if an item changes, since the function may be meant to append to it.
    """
    if not isinstance(value, list | tuple):
        return convert(value)
    items = list(map(convert, value))
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return items if isinstance(value, list) else tuple(items)
