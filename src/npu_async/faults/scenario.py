"""Scenario files: `[[fault]]` tables in TOML."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from npu_async.compat import tomllib
from npu_async.errors import InputError
from npu_async.faults.fault import Fault, fault_from_fields
from npu_async.faults.result import VERSION, VERSIONS
from npu_async.settings.limits import MAX_FAULTS, MAX_SCENARIO_BYTES, read_bounded

_TABLE_HEADER = re.compile(r"\s*\[\[\s*fault\s*\]\]")
# tomllib needs quadratic time and memory for a key with many dots.
_DEEP_KEY = re.compile(r"(?:^|[{,])[^#\n.={,]*(?:\.[^#\n.={,]*){16}", re.MULTILINE)


class Scenario(NamedTuple):
    """What a scenario file holds."""

    faults: list[Fault]
    expected_result: str | None  # the digest of the fault-free run's

    def as_toml(self, comments: Iterable[str]) -> str:
        """Return the text of a scenario file that begins with these comments."""
        lines = [f"# {''.join(filter(str.isprintable, comment))}".rstrip() for comment in comments]
        if self.expected_result:
            lines.append(f'expected_result = "{self.expected_result}"')
        for fault in self.faults:
            fields = {key: value for key, value in asdict(fault).items() if value is not None}
            lines += [
                "",
                "[[fault]]",
                *(f"{key} = {json.dumps(value)}" for key, value in fields.items()),
            ]
        return "\n".join(lines) + "\n"


def load_scenario(path: str | os.PathLike[str]) -> list[Fault]:
    """Read the faults of a TOML file."""
    return read_scenario(path).faults


def read_scenario(path: str | os.PathLike[str]) -> Scenario:
    """Read a scenario file. An error names the line of the fault that is wrong."""
    text, document = _read_toml(Path(path))
    for key in document:
        if key not in ("fault", "expected_result"):
            known = "a scenario has only [[fault]] tables and an expected_result"
            raise InputError(f"{path}: unknown key {key!r}; {known}")
    expected = document.get("expected_result")
    if expected is not None and not (isinstance(expected, str) and expected.startswith(VERSIONS)):
        raise InputError(f"{path}: expected_result begins with {VERSION}, as explore writes it")
    tables = document.get("fault")
    if not tables or not isinstance(tables, list) or set(map(type, tables)) != {dict}:
        raise InputError(f"{path}: expected one or more [[fault]] tables, with double brackets")
    if len(tables) > MAX_FAULTS:
        raise InputError(f"{path}: more than the limit of {MAX_FAULTS} faults")
    lines = [n for n, line in enumerate(text.split("\n"), 1) if _TABLE_HEADER.match(line)]
    faults = []
    for index, table in enumerate(tables):
        try:
            faults.append(fault_from_fields(table))
        except InputError as error:
            line = f":{lines[index]}" if len(lines) == len(tables) else ""
            raise InputError(f"{path}{line}: fault {index + 1}: {error}") from None
    return Scenario(faults, expected)


def _read_toml(path: Path) -> tuple[str, dict[str, Any]]:
    """Return a file's text and the TOML document in it."""
    data = read_bounded(path, MAX_SCENARIO_BYTES)
    # Valid values are ASCII, so bytes of another code page can only matter in a comment.
    text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return text, tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a scenario") from None
