"""Assertions on the order of a log's events, and the time between them."""

from npu_async.events.log import EventLog
from npu_async.settings.limits import SECOND


def assert_order(log: EventLog, *names: str, **fields: object) -> None:
    """Assert that events of these names and field values come in this order, among others."""
    __tracebackhide__ = True
    if len(names) < 2:
        raise TypeError("assert_order needs two event names or more")
    events = log.find(*names, **fields)
    remaining = iter(events)
    for position, name in enumerate(names):
        if not any(event.event == name for event in remaining):
            after = f" after {names[position - 1]}" if position else ""
            found = ", ".join(event.event for event in events[:20]) or "none of them"
            raise AssertionError(f"there is no {name}{_having(fields)}{after}; the log has {found}")


def assert_latency(
    log: EventLog,
    since: str,
    until: str,
    *,
    at_most: float | None = None,
    at_least: float | None = None,
    **fields: object,
) -> float:
    """Bound the emulated seconds from the first `since` to the next `until`, and return them.

    The field values apply to `until`.
    """
    __tracebackhide__ = True
    if at_most is None and at_least is None:
        raise TypeError("assert_latency needs at_most or at_least")
    starts, ends = log.find(since), log.find(until, **fields)
    if not starts:
        raise AssertionError(f"there is no {since}")
    end = next((event for event in ends if event.seq > starts[0].seq), None)
    if end is None:
        raise AssertionError(f"there is no {until}{_having(fields)} after {since}")
    seconds: float = (end.t_ns - starts[0].t_ns) / SECOND
    took = f"{until}{_having(fields)} came {seconds:g} s after {since}"
    if at_most is not None and seconds > at_most:
        raise AssertionError(f"{took}, which is over {at_most:g} s")
    if at_least is not None and seconds < at_least:
        raise AssertionError(f"{took}, which is under {at_least:g} s")
    return seconds


def _having(fields: dict[str, object]) -> str:
    """Name field values, for a message."""
    return "".join(f" with {key}={value!r}" for key, value in fields.items())
