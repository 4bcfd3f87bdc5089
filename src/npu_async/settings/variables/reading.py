"""Reads an environment by the table.

Reading never raises. Upstream refuses a bad value only when it comes to need it, so the refusal is
kept for that moment, and the variable has its default meanwhile.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from npu_async.errors import InputError
from npu_async.settings.variables import parsers
from npu_async.settings.variables.row import Reader, Row, Use
from npu_async.settings.variables.table import rows_by_name

_ROWS = rows_by_name(Use.CORE, Use.SCRIPTS, Use.NONE)
_WITHOUT_EFFECT = rows_by_name(Use.NONE)
_DEFAULTS = {
    name: None if row.default is None else row.parse(row.default) for name, row in _ROWS.items()
}
_LONGEST_QUOTE = 200
# These are the variables that a log keeps, and that the async API takes.
VARIABLES = frozenset(rows_by_name(Use.CORE, Use.NONE))
# These follow a program to another machine.
OF_A_PROGRAM = frozenset(_ROWS)


class BadValue(NamedTuple):
    """A variable whose reader refuses it."""

    name: str
    value: str
    expected: str
    reader: Reader

    @property
    def problem(self) -> str:
        return f"{self.name} should be {self.expected}, not {self.value[:_LONGEST_QUOTE]!r}"

    @property
    def text(self) -> str:
        """What its reader says, in the words that programs and people search for."""
        if self.reader is Reader.HCCL:
            return (
                f"EI0001: Value {self.value[:_LONGEST_QUOTE]} for environment variable {self.name} "
                f"is invalid. Expected value : {self.expected}"
            )
        if self.reader is Reader.C10D:
            return f"Invalid value for environment variable: {self.name}"
        return self.problem


class Reading(NamedTuple):
    """Holds the value of every variable by its name, and those that were bad."""

    values: Mapping[str, Any]
    bad_values: tuple[BadValue, ...]

    def of_either_name(self, name: str, older: str) -> Any:
        """Return the value of a variable that has an older name too."""
        return self.values[name if self.values[older] is None else older]

    def refused_by(self, *readers: Reader) -> BadValue | None:
        """Return the first variable whose value one of these readers refuses."""
        return next((bad for bad in self.bad_values if bad.reader in readers), None)


def _given(env: Mapping[str, str]) -> Iterator[tuple[str, str, Row]]:
    """Yield the name, text and row of each variable that counts as set."""
    for name in sorted(_ROWS.keys() & env.keys()):
        row, text = _ROWS[name], env[name]
        is_unset = not text and row.reader in (Reader.HCCL, Reader.EMULATOR)
        if not is_unset and row.yields_to not in env:
            yield name, text, row


def read_variables(env: Mapping[str, str]) -> Reading:
    values, bad_values = dict(_DEFAULTS), []
    for name, text, row in _given(env):
        try:
            values[name] = row.parse(text)
        except ValueError as expected:
            bad_values.append(BadValue(name, text, str(expected), row.reader))
    return Reading(values, (*bad_values, *_bad_choice_of_link(env)))


def _bad_choice_of_link(env: Mapping[str, str]) -> Iterator[BadValue]:
    """Yield the refusal if PCIe and RoCE are both on within a server, or just one is turned off."""
    names = ("HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE")
    given = {name: env[name] for name in names if env.get(name)}
    if list(given.values()) in (["0"], ["1", "1"]):
        name, text = given.popitem()
        yield BadValue(name, text, f"1 in just one of {' and '.join(names)}", Reader.HCCL)


def check_input(env: Mapping[str, str], *readers: Reader) -> None:
    """Refuse, as bad input to the emulator, a value that one of these readers would refuse."""
    if bad := read_variables(env).refused_by(*readers):
        raise InputError(bad.problem)


def emulated_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the part of an environment that the core reads."""
    return {name: env[name] for name in sorted(VARIABLES & env.keys())}


def notes_on(env: Mapping[str, str]) -> Iterator[str]:
    """Yield a note for each variable that does not do what it seems to."""
    for name, text, row in _given(env):
        if name in _WITHOUT_EFFECT:
            if text.lower() not in ("", (row.default or "0").lower()):
                yield f"{name} has an effect on hardware, and none here"
        elif row.parse is parsers.switch and not parsers.has_leading_integer(text):
            yield f"{name}={text[:_LONGEST_QUOTE]} means 0, since torch_npu reads it as a number"
