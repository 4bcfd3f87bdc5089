"""A fault: what, where and when."""

import contextlib
import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast, get_args

from npu_async.errors import InputError
from npu_async.events.roles import ROLE_PATTERN
from npu_async.faults.landing import check_landing
from npu_async.settings.limits import MAX_RANKS, MAX_SPEC_CHARS, seconds_to_ns

Kind = Literal[
    "uce",
    "ecc",
    "suspect-mem",
    "suspect-remote",
    "link",
    "retry-failed",
    "async-error",
    "aicore",
    "oom",
    "bitflip",
    "hang",
    "delay",
    "kill",
    "slow",
    "slow-link",
]
Target = Literal["param", "grad", "optimizer", "shared", "temp", "outside"]
CallName = Literal["stop_device", "restart_device", "check_uce_in_memory", "reinit_process_group"]

TRIGGERS = ("op", "collective", "step", "forward", "at", "call")
ALWAYS_DAMAGING = ("uce", "ecc", "bitflip")
# These break nothing, and need no trigger.
SLOWDOWNS = ("slow", "slow-link")
_MAX_FACTOR = 1_000_000
_MAX_COUNT = 2**63 - 1
_INTEGER_RANGES = {
    "rank": (0, MAX_RANKS - 1),
    "peer": (0, MAX_RANKS - 1),
    "op": (1, _MAX_COUNT),
    "collective": (1, _MAX_COUNT),
    "step": (1, _MAX_COUNT),
    "forward": (1, _MAX_COUNT),
    "code": (1, 25),
    "failed_polls": (1, _MAX_COUNT),
}
_TIMES = ("at", "seconds")
_KINDS_TAKING = {
    "peer": ("link", "slow-link"),
    "factor": SLOWDOWNS,
    "target": (*ALWAYS_DAMAGING, "suspect-mem", "suspect-remote"),
    "seconds": ("delay", "link", *SLOWDOWNS),
    "code": ("async-error",),
    "failed_polls": ("async-error",),
}


@dataclass(frozen=True, slots=True, repr=False)
class Fault:
    """One fault. `Fault("uce", rank=1, step=3)` is the spec `uce:rank=1,step=3`."""

    kind: Kind
    _: KW_ONLY
    role: str | None = None
    rank: int
    peer: int | None = None
    factor: float | None = None
    op: int | None = None
    collective: int | None = None
    step: int | None = None
    forward: int | None = None
    at: float | None = None
    call: CallName | None = None
    target: Target | None = None
    seconds: float | None = None
    code: int | None = None
    failed_polls: int | None = None
    landing: str | None = None

    def __post_init__(self) -> None:
        _check_choice("kind", self.kind, get_args(Kind))
        given = self._given()
        if self.rank is None:
            raise InputError("say where, with rank=R")
        for key, value in given.items():
            _check_value(key, value)
            if self.kind not in _KINDS_TAKING.get(key, (self.kind,)):
                kinds = ", ".join(_KINDS_TAKING[key])
                raise InputError(f"{key} does not apply to {self.kind}, only to {kinds}")
        triggers = [key for key in TRIGGERS if key in given]
        if self.kind in SLOWDOWNS:
            if self.factor is None:
                raise InputError("say how many times slower, with factor=F")
            if self.landing is not None:
                raise InputError(f"a landing does not apply to {self.kind}, which raises no error")
        if len(triggers) > 1 or not (triggers or self.kind in SLOWDOWNS):
            raise InputError(
                f"say when, with exactly one of {', '.join(TRIGGERS)}; "
                f"got {' and '.join(triggers) or 'none'}"
            )
        if self.kind == "delay" and self.seconds is None:
            raise InputError("say how long a delay lasts, with seconds=S")
        if self.landing is not None and triggers[0] in ("at", "call"):
            raise InputError(f"a landing counts from an op, collective or step, not {triggers[0]}")
        if self.peer == self.rank:
            raise InputError("a link needs two ends, but peer equals rank")
        if self.kind == "bitflip" and self.target in ("temp", "outside"):
            raise InputError(f"a bitflip in target={self.target} would change nothing")

    @staticmethod
    def parse(spec: str) -> "Fault":
        """Read `KIND:key=value,...`."""
        if len(spec) > MAX_SPEC_CHARS:
            raise InputError(f"a fault spec may have at most {MAX_SPEC_CHARS} characters")
        try:
            return fault_from_fields(_fields_in(spec))
        except InputError as error:
            raise InputError(f"fault {spec!r}: {error}") from None

    def __str__(self) -> str:
        items = (
            f"{key}={value}".removesuffix(".0" if isinstance(value, float) else "")
            for key, value in self._given().items()
        )
        return f"{self.kind}:{','.join(items)}"

    def __repr__(self) -> str:
        return f"Fault.parse({str(self)!r})"

    def _given(self) -> dict[str, Any]:
        """Return the keys that have a value, in the order in which a spec lists them."""
        return {key: value for key in _KEYS if (value := getattr(self, key)) is not None}


_KEYS = tuple(field.name for field in dataclasses.fields(Fault) if field.name != "kind")


def as_fault(fault: Fault | str) -> Fault:
    """Return a fault that was given as an object or as a spec."""
    if not isinstance(fault, Fault | str):
        raise InputError(f"a fault is a Fault or a spec such as 'uce:rank=1,op=2', not {fault!r}")
    return Fault.parse(fault) if isinstance(fault, str) else fault


def as_faults(faults: Iterable[Fault | str] | Fault | str) -> list[Fault]:
    """Return a list of faults, given one or many, as objects or as specs."""
    return list(map(as_fault, [faults] if isinstance(faults, Fault | str) else faults))


def fault_from_fields(fields: Mapping[str, Any]) -> Fault:
    """Make a fault from the keys of a spec or of a scenario's table, and refuse unknown ones."""
    if "kind" not in fields:
        raise InputError(f"say what, with a kind from {', '.join(get_args(Kind))}")
    for key in fields:
        if key != "kind":
            _check_choice("key", key, _KEYS)
    complete: dict[str, Any] = {"rank": None, **fields}
    return Fault(**complete)


def _fields_in(spec: str) -> dict[str, Any]:
    """Split a spec into its kind and its keys with their values."""
    kind, _, rest = spec.partition(":")
    fields: dict[str, Any] = {"kind": kind.strip()}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"expected key=value, not {key!r}")
        if key in fields:
            raise InputError(f"{key} is given twice")
        fields[key] = _converted(key, value)
    return fields


def _converted(key: str, text: str) -> int | float | str:
    """Return a value as its key's type. A bad one stays text, and is refused with its range."""
    with contextlib.suppress(ValueError):
        if key in _INTEGER_RANGES:
            return int(text)
        if key in (*_TIMES, "factor"):
            return float(text)
    return text


def _check_value(key: str, value: object) -> None:
    """Refuse a value that is not of its key's type and range."""
    if key in _TIMES:
        seconds_to_ns(key, value if isinstance(value, int | float) else str(value))
    elif key in _INTEGER_RANGES:
        low, high = _INTEGER_RANGES[key]
        if type(value) is not int or not low <= value <= high:
            upto = "" if high == _MAX_COUNT else f" to {high}"
            raise InputError(f"{key} must be a whole number from {low}{upto}, not {value!r}")
    elif key == "factor":
        is_a_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_a_number and 1 <= cast("float", value) <= _MAX_FACTOR):
            raise InputError(f"factor must be a number from 1 to {_MAX_FACTOR}, not {value!r}")
    elif key == "role":
        if not (isinstance(value, str) and ROLE_PATTERN.fullmatch(value)):
            raise InputError(
                f"a role is a name of letters, digits, _, . and -, such as Worker or Worker#2, "
                f"not {value!r}"
            )
    elif key == "landing":
        check_landing(value)
    else:
        _check_choice(key, value, get_args(Target if key == "target" else CallName))


def _check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices, and suggest the nearest."""
    if value not in choices:
        close = difflib.get_close_matches(str(value).lower(), choices, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
        raise InputError(f"unknown {what} {value!r}; {hint}")


def time_of(fault: Fault) -> float | None:
    """Return the seconds at which a fault is due, or None if another trigger fires it."""
    has_a_trigger = any(getattr(fault, key) is not None for key in TRIGGERS)
    return fault.at if has_a_trigger else 0


def is_for_role(fault: Fault, role: str | None) -> bool:
    """Return whether a fault may strike in this role. One that names none may strike in any."""
    return fault.role in (None, role)


def any_is_a_failure(faults: Iterable[Fault]) -> bool:
    """Return whether any of these faults does more than slow the job down."""
    return any(fault.kind not in SLOWDOWNS for fault in faults)


def does_damage(fault: Fault) -> bool:
    """Return whether the fault changes bytes in memory."""
    return fault.target is not None or fault.kind in ALWAYS_DAMAGING
