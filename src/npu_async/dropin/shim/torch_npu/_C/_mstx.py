"""Writes `mstx` marks and ranges to the event log."""

import itertools
import threading
from collections import defaultdict

from npu_async.dropin.process.state import state
from npu_async.errors import loggable
from npu_async.events.inputs import Mstx

_ids = itertools.count(1)
_pushed: defaultdict[tuple[int, str], list[int]] = defaultdict(list)  # by thread and domain
_messages: dict[int, str] = {}  # of the open ranges


def _log(event: Mstx) -> None:
    """Log the event once the runtime is initialised, since a mark does not start it."""
    event.message, event.domain = loggable(event.message), loggable(event.domain)
    state.lazy_call(lambda: state.session().call(event))


def _mark(message: str, stream: int | None, device: int | None, _: int, domain: str) -> None:
    _log(Mstx("mark", message, domain, stream=stream, device=device))


def _range_start(message: str, stream: int | None, device: int | None, _: int, domain: str) -> int:
    range_id = next(_ids)
    _messages[range_id] = message
    _log(Mstx("start", message, domain, range_id, stream=stream, device=device))
    return range_id


def _range_end(range_id: int, domain: str) -> None:
    if range_id in _messages:
        _log(Mstx("end", _messages.pop(range_id), domain, range_id))


def _range_push(message: str, stream: int | None, device: int | None, _: int, domain: str) -> int:
    """Start a range on the calling thread's stack, and return its depth."""
    stack = _pushed[threading.get_ident(), domain]
    stack.append(_range_start(message, stream, device, _, domain))
    return len(stack) - 1


def _range_pop(domain: str) -> int:
    """End the calling thread's innermost range. Return its depth, or -1 if there is none."""
    stack = _pushed[threading.get_ident(), domain]
    if not stack:
        return -1
    _range_end(stack.pop(), domain)
    return len(stack)


def _mark_on_host(message: str, domain: str) -> None:
    _mark(message, None, None, 0, domain)


def _range_start_on_host(message: str, domain: str) -> int:
    return _range_start(message, None, None, 0, domain)


def _range_push_on_host(message: str, domain: str) -> int:
    return _range_push(message, None, None, 0, domain)
