"""Recovers from an error's text the facts that a log does not have as fields."""

import re

import msgspec

from npu_async.errors import Reason
from npu_async.events.derived import HostRaised
from npu_async.events.inputs import KernelError

_REASONS: dict[str, Reason] = {
    "EI0006": "connect-timeout",
    "retrieving hcclUniqueId": "root-info-timeout",
    "NPU out of memory": "out-of-memory",
}
_ABSENT = re.compile(r"ranks? ([\d, ]+?)(?: and more)? did not arrive")  # it names at most 8


def with_facts(raised: HostRaised) -> HostRaised:
    if raised.reason is not None:
        return raised
    reason = next((reason for words, reason in _REASONS.items() if words in raised.error), None)
    named = _ABSENT.search(raised.error)
    absent = tuple(map(int, re.findall(r"\d+", named[1]))) if named else ()
    return msgspec.structs.replace(raised, reason=reason, absent=absent)


def is_refusal_of_unsafe_data(failed: HostRaised | KernelError) -> bool:
    return "There is unsafe data" in failed.error
