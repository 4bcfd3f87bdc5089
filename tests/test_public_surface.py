"""What is promised to keep working. `make golden` adds to the list, and never takes from it."""

import dataclasses
import enum
import inspect

import pytest
import typer.main
from support import TESTS, python

import npu_async as npu
from npu_async import testing
from npu_async.cli.main import app

PROMISED = TESTS / "public_surface.txt"


def parameters_of(name, function):
    """A line each, so that a new optional one changes no old line."""
    yield name
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for position, each in enumerate(given):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
        yield f"{name}({place}: {each.replace(annotation=each.empty)})"


def names_in(name, value):
    if inspect.isfunction(value):
        yield from parameters_of(name, value)
        return
    yield name
    if inspect.ismodule(value):
        members = value.__all__
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        members = value.__members__
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = {*vars(value), *(field.name for field in fields)}
    else:
        return
    if value in (npu.Cluster, npu.Fault, npu.DebugInfoWriter):  # those that users make
        yield from parameters_of(name, value.__init__)
    for member in members:
        if not member.startswith("_"):
            yield from names_in(f"{name}.{member}", getattr(value, member, None))


def surface():
    yield from names_in("npu", npu)
    yield from names_in("npu.testing", testing)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"npu-async {name} {flag}" for flag in option.opts + option.secondary_opts)


def test_nothing_promised_is_gone_and_nothing_is_public_by_accident(request):
    promised, present = set(PROMISED.read_text().splitlines()), set(surface())
    if request.config.getoption("--update-golden"):
        promised |= present
        PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised)))
    assert (sorted(promised - present), sorted(present - promised)) == ([], [])
    assert dir(npu) == npu.__all__


@pytest.mark.parametrize("command", ["--help", "explain", "report", "trace"])
def test_help_and_the_log_commands_import_no_torch(command, tmp_path):
    words = [] if command == "--help" else [TESTS / "golden/uce_recovery.jsonl"]
    words += ["-o", tmp_path / "out"] if command in ("report", "trace") else []
    program = "import sys; sys.modules['torch'] = None; from npu_async.cli.main import main; main()"
    done = python("-c", program, command, *words)
    assert (done.returncode, done.stderr) == (0, "")
