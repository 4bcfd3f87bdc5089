"""A device's error state, its spellings, and what the process has noticed of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.errors import ECC, FORCE_STOP, UCE, DriverCode, ErrCode, Failure
from npu_async.events.base import Event


class Range(NamedTuple):
    address: int
    nbytes: int


def direct_failure(
    code: DriverCode, cann_text: str, call: str, cause: Event | None = None
) -> Failure:
    """Return what a call of CANN's runtime raises on the caller's thread when it gives a code."""
    what = code.tag or call
    tail = f"\n{cann_text}" if cann_text else ""
    if code is ECC:
        what, tail = f"{what}.{cann_text}time is ", ""
    elif not code.tag:
        tail = (f"\n[Error]: {code.reason}" if code.reason else ".") + tail
    problem = f"{what}, error code is {code.number}"
    text = f"{call}:torch_npu/csrc/core/npu/NPUStream.cpp:0 NPU function error: {problem}"
    failure = Failure(text, ErrCode.ACL, tail=tail, cause=cause)
    failure.headline = problem
    return failure


@dataclass(slots=True)
class DriverError:
    """A device's error, with the event that logged it and any memory that it has damaged."""

    code: DriverCode
    cann_text: str
    event: Event
    ranges: tuple[Range, ...] = ()

    def direct_form(self, call: str) -> Failure:
        """Return the failure that a runtime call raises on the caller's thread."""
        return direct_failure(self.code, self.cann_text, call, self.event)

    def queue_text(self) -> str:
        """Return what the task queue says after a launch has failed over this error."""
        if not self.code.tag:
            return f"error code is {self.code.number}\n{self.code.reason}\n{self.cann_text}"
        return f"{self.code.tag}, {'' if self.code in (UCE, FORCE_STOP) else self.cann_text}"


@dataclass(slots=True)
class Noticed:
    """The faults that torch_npu knows of, since one of its own calls has failed over them."""

    uce_ranges: list[Range] = field(default_factory=list)
    ecc: bool = False
    stashed: DriverError | None = None  # swallowed by a work query, for a later collective

    def note(self, error: DriverError) -> None:
        """Record that a call has failed over this error."""
        self.ecc |= error.code is ECC
        self.uce_ranges += [span for span in error.ranges if span not in self.uce_ranges]

    def stash(self, error: DriverError) -> None:
        """Note an error that a query has swallowed, and keep it for a later collective to raise."""
        self.note(error)
        self.stashed = error
