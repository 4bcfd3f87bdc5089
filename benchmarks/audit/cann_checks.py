"""Finds what a function of CANN checks of its arguments on an A2.

It follows the function's text with the chip known and the arguments unknown. So it takes only the
chip's side of a branch on the chip, and both sides of any other.
"""

import functools
import operator
import re
from collections import ChainMap
from typing import NamedTuple

from audit.cpp_source import (
    Branch,
    Group,
    Label,
    Plain,
    Switch,
    is_group,
    names_in,
    read_source,
    split,
    statements_of,
    unqualified,
)

_ENTRY = re.compile(r"\baclnnStatus\s+(aclnn\w+)GetWorkspaceSize\s*\(")
_LEFT_OUT = {"experimental", "examples", "tests", "stub"}
# In the order of CANN's enumeration, since its sources compare them.
_CHIPS = """
    ASCEND910 ASCEND910B ASCEND910_93 ASCEND910_95 ASCEND950 ASCEND910E ASCEND310 ASCEND310B
    ASCEND310C ASCEND310P
""".split()
_ON_AN_A2 = {
    "GetSocVersion": _CHIPS.index("ASCEND910B"),
    "GetCurNpuArch": 2201,
    "IsRegBase": False,
    "IsRegbase": False,
}
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_DEEPEST_CALL = 7


class Check(NamedTuple):
    """A list of dtypes, or a most number of dimensions, that something is held against."""

    subject: str  # an argument's name, or what is computed from some, as in `promoted(a, b)`
    allowed: frozenset | int
    is_certain: bool  # every call with some elements reaches it


class Checked(NamedTuple):
    tensors: list  # the names of the function's tensor arguments
    checks: list


class Cann:
    """The functions of some of CANN's operator repositories."""

    def __init__(self, checkouts):
        self._entries, self._by_name = {}, {}
        for checkout in checkouts:
            for path in sorted(checkout.rglob("*.[ch]*")):
                if path.suffix in (".cpp", ".h") and not _LEFT_OUT & set(
                    path.relative_to(checkout).parts
                ):
                    self._add(path)

    def _add(self, path):
        self._by_name.setdefault(path.name, []).append(path)
        if path.suffix == ".cpp" and path.name.startswith("aclnn"):
            for name in _ENTRY.findall(path.read_text(encoding="utf-8", errors="replace")):
                self._entries.setdefault(name, path)

    def checks_of(self, name):
        """Return what a function such as `aclnnAdd` checks, or None if its source is not there."""
        if name not in self._entries:
            return None
        sources = [read_source(path) for path in self._with_includes(self._entries[name])]
        walk = _Walk(sources)
        for entry in walk.functions.get(f"{name}GetWorkspaceSize", ()):
            names = entry.parameter_names
            walk.run(statements_of(entry.body), {name: name for name in names}, [])
            kinds = ({"aclTensor", "aclTensorList"} & set(tokens) for tokens in entry.parameters)
            tensors = [name for name, kind in zip(names, kinds, strict=False) if kind]
            return Checked(tensors, list(dict.fromkeys(walk.checks)))
        return None

    def _with_includes(self, path):
        """Return the file, then the headers that it includes, each with its own source."""
        found, nearest = [path], functools.partial(_shared_folders, path)
        for file in found:  # It grows meanwhile.
            headers = _headers_of(file) if file is path or file.suffix == ".h" else ()
            for name in (header + suffix for header in headers for suffix in (".h", ".cpp")):
                best = max(self._by_name.get(name, (path,)), key=nearest)
                if best not in found:
                    found.append(best)
        return found


@functools.cache
def _headers_of(path):
    return re.findall(r'#include "(?:.*/)?(.+)\.h"', path.read_text("utf-8", errors="replace"))


def _shared_folders(path, other):
    return len(set(path.parents) & set(other.parents))


class _Walk:
    """Evaluates statements.

    A value is a number, a set of dtypes, a subject's text, a check's outcome, or None if unknown.
    """

    def __init__(self, sources):
        self.functions = ChainMap(*(source.functions for source in sources))
        self.checks = []
        self._constants = ChainMap(*(source.constants for source in sources))
        self._doubts = self._depth = 0

    def run(self, statements, variables, returned):
        """Add what may be returned to `returned`, and tell whether the end is never reached."""
        doubts = self._doubts
        try:
            return any(self._run_one(statement, variables, returned) for statement in statements)
        finally:
            self._doubts = doubts

    def _run_one(self, statement, variables, returned):
        match statement:
            case Branch():
                return self._run_branch(statement, variables, returned)
            case Switch(subject, body):
                return self._run_switch(self.value(subject, variables), body, variables, returned)
            case Plain(("return", *tokens)):
                returned.append(self.value(tuple(tokens), variables))
                return True
            case Plain(tokens) if "=" in tokens[1:]:
                at = tokens.index("=")
                variables[tokens[at - 1]] = self.value(tokens[at + 1 :], variables)
            case Plain(tokens):
                self.value(tokens, variables)
        return False

    def _run_branch(self, branch, variables, returned):
        condition = self.value(branch.condition, variables)
        if isinstance(condition, bool):
            return self.run(branch.then if condition else branch.otherwise, variables, returned)
        if any(word.startswith("OP_LOGE") for word in _words_of(branch.then)):
            self._add_refusals(branch.condition, variables)
            return self.run(branch.otherwise, variables, returned)
        self._doubts += 1
        sides = [(side, dict(variables)) for side in (branch.then, branch.otherwise)]
        going_on = [own for side, own in sides if not self.run(side, own, returned)]
        for name in set().union(*going_on):
            variables[name] = _either(own.get(name) for own in going_on)
        is_a_guard = {"IsEmpty", "nullptr", "false", "ACLNN_SUCCESS"} & {
            *names_in(branch.condition),
            *(_words_of(branch.then) & {"false"}),
        }
        # What follows a side that returns is in doubt too, unless that only turns bad calls away.
        if len(going_on) == 2 or is_a_guard:
            self._doubts -= 1
        return not going_on

    def _run_switch(self, subject, body, variables, returned):
        if not isinstance(subject, int):
            return self._run_branch(Branch((), body), variables, returned)
        starts = {
            self.value(statement.value, variables) if statement.value else "default": at
            for at, statement in enumerate(body)
            if isinstance(statement, Label)
        }
        rest = body[starts.get(subject, starts.get("default", len(body))) :]
        end = rest.index(Plain(("break",))) if Plain(("break",)) in rest else len(rest)
        return self.run(rest[:end], variables, returned)

    def _add_refusals(self, condition, variables):
        """Add the checks in a condition under which the function logs an error."""
        for reason in split(condition, "||"):
            parts = [p for p in split(reason, "&&") if self.value(p, variables) is not True]
            if any(self.value(part, variables) is False for part in parts):
                continue
            for part in parts:
                match part:
                    case ("!", *test) if isinstance(check := self.value(test, variables), Check):
                        self._add_check(check.subject, check.allowed, is_alone=len(parts) == 1)
                    case (*rank, ">", limit) if {"GetDimNum"} & set(names_in(rank)):
                        values = self.value(rank[:1], variables), self.value((limit,), variables)
                        self._add_check(*values, is_alone=len(parts) == 1)

    def _add_check(self, subject, allowed, is_alone=True):
        if isinstance(subject, str) and isinstance(allowed, frozenset | int):
            self.checks.append(Check(subject, allowed, is_alone and not self._doubts))

    def value(self, tokens, variables):
        tokens = tuple(tokens)
        if "?" in tokens and ":" in tokens[tokens.index("?") :]:
            mark = tokens.index("?")
            colon = tokens.index(":", mark)
            condition = self.value(tokens[:mark], variables)
            sides = {True: tokens[mark + 1 : colon], False: tokens[colon + 1 :]}
            taken = [sides[condition]] if isinstance(condition, bool) else sides.values()
            return _either([self.value(side, variables) for side in taken])
        for connective, deciding in (("||", True), ("&&", False)):
            if connective in tokens:
                return self._connected(split(tokens, connective), deciding, variables)
        if tokens and "cast" in str(tokens[0]) and is_group(tokens[-1], "("):
            return self.value(tokens[-1].tokens, variables)
        for sign, compare in _COMPARISONS.items():
            if tokens.count(sign) == 1:
                sides = [self.value(side, variables) for side in split(tokens, sign)]
                return compare(*sides) if all(isinstance(side, int) for side in sides) else None
        return self._operand(tokens, variables)

    def _connected(self, parts, deciding, variables):
        is_known = True
        for part in parts:
            value = self.value(part, variables)
            if value is deciding:
                return deciding
            is_known &= isinstance(value, bool)
        return not deciding if is_known else None

    def _operand(self, tokens, variables):
        match tokens:
            case ("!", *rest):
                value = self.value(rest, variables)
                return not value if isinstance(value, bool) else None
            case ("*" | "&", *rest) | (Group("(", rest),):
                return self.value(rest, variables)
            case (*_, Group("{", items)):
                dtypes = [self.value(item, variables) for item in split(items, ",") if item]
                return _either(dtypes) if all(isinstance(d, frozenset) for d in dtypes) else None
            case (*_, str(name), Group("(")) if unqualified(name) in _ON_AN_A2:
                return _ON_AN_A2[unqualified(name)]
            case (str(name),):
                return self._named(name, variables)
            case (str(name), Group("(", arguments)):
                values = [self.value(item, variables) for item in split(arguments, ",") if item]
                return self._call(unqualified(name), values)
            case (*owner, "->" | ".", "GetDataType", Group()) | (*owner, Group("[")):
                return self.value(owner, variables)
        return None

    def _named(self, name, variables):
        name = unqualified(name)
        if name in variables:
            return variables[name]
        if name in self._constants:
            return self.value(self._constants[name], {name: None})
        if name.startswith("DT_"):
            return frozenset((name,))
        if name.startswith("ASCEND"):
            return _CHIPS.index(name) if name in _CHIPS else len(_CHIPS)
        if name.removeprefix("DAV_").isdecimal():
            return int(name.removeprefix("DAV_"))
        return {"true": True, "false": False, "MAX_SUPPORT_DIMS_NUMS": 8}.get(name)

    def _call(self, name, values):
        if name in ("OP_CHECK_DTYPE_NOT_SUPPORT", "OP_CHECK_DTYPE_NOT_MATCH", "OP_CHECK_MAX_DIM"):
            return self._add_check(*values[:2])
        if name == "CheckType":
            return Check(*values[:2], is_certain=False)
        if name == "OP_CHECK" and isinstance(values[0], Check):
            return self._add_check(values[0].subject, values[0].allowed)
        overloads = [
            f for f in self.functions.get(name, ()) if len(f.parameter_names) >= len(values)
        ]
        result = None
        if overloads and self._depth < _DEEPEST_CALL:
            function = min(overloads, key=lambda overload: len(overload.parameters))
            names = function.parameter_names
            variables = dict.fromkeys(names) | dict(zip(names, values, strict=False))
            returned = []
            self._depth += 1
            self.run(statements_of(function.body), variables, returned)
            self._depth -= 1
            result = _either(returned)
            if result is True and values and name.startswith("Check"):
                return None  # Its refusals were left out, so it only seems always to pass.
        subjects = [value for value in values if isinstance(value, str)]
        if subjects and re.search("promote|combine|infer.*type", name, re.IGNORECASE):
            return _promoted(subjects)
        return result


def _promoted(subjects):
    arguments = set(re.findall(r"\w+", " ".join(subjects))) - {"promoted"}
    return f"promoted({', '.join(sorted(arguments))})"


def _words_of(statements):
    plain = (statement for statement in statements if isinstance(statement, Plain))
    return {word for statement in plain for word in names_in(statement.tokens)}


def _either(values):
    """Return a value that stands for any of these."""
    values = list(dict.fromkeys(values))
    if len(values) == 1:
        return values[0]
    if subjects := [value for value in values if isinstance(value, str)]:
        return _promoted(subjects)
    lists = [value for value in values if isinstance(value, frozenset)]
    return frozenset().union(*lists) if lists else None
