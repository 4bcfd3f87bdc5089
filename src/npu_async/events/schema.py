"""Every event type, by name."""

from collections.abc import Iterable

from npu_async.errors import InputError
from npu_async.events import base, checks, derived, graphs, inputs, memory, migration
from npu_async.events.base import Event

EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for module in (base, inputs, graphs, derived, checks, memory, migration)
    for kind in vars(module).values()
    # msgspec tags the abstract bases too, with their class names.
    if isinstance(kind, type)
    and issubclass(kind, Event)
    and kind.__struct_config__.tag != kind.__name__
}


def types_named(names: Iterable[str]) -> frozenset[type[Event]]:
    """Return the event types of these names.

    A misspelt name is an error, since it would match nothing and a test on it would pass.
    """
    try:
        return frozenset(EVENT_TYPES[name] for name in names)
    except KeyError as error:
        known = ", ".join(sorted(EVENT_TYPES))
        raise InputError(f"no event is named {error}; the names are {known}") from None
