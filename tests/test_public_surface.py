"""What is promised to keep working. `make golden` adds to the list, and never takes from it."""

import dataclasses
import enum
import inspect
import typing

import pytest
import typer.main
from support import TESTS, python

import npu_async as npu
from npu_async import testing
from npu_async.analysis.explain import result
from npu_async.cli.main import app
from npu_async.events.schema import EVENT_TYPES
from npu_async.faults.fault import Kind
from npu_async.settings.variables.row import Use
from npu_async.settings.variables.table import rows_by_name
from npu_async.testing import plugin

PROMISED = TESTS / "public_surface.txt"
PROTOCOLS = "__await__ __enter__ __aenter__ __aiter__ __getitem__ __len__ __bool__ __str__".split()


def parameters_of(name, function, is_method=False):
    """Yield a line for each parameter, so that a new optional one changes no old line."""
    yield name
    if inspect.iscoroutinefunction(function):
        yield f"{name} is async"
    given = list(inspect.signature(function).parameters.values())
    if is_method:
        given = given[1:]
    for position, parameter in enumerate(given):
        place = (
            "keyword"
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            else position
        )
        yield f"{name}({place}: {parameter.replace(annotation=parameter.empty)})"


def fields_of(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields]


def names_in(name, value, is_method=False):
    """Yield a line for a public name, and for each of its members and parameters."""
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters_of(name, value, is_method)
        return
    yield name
    if inspect.ismodule(value):
        members = value.__all__
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        members = value.__members__
    elif inspect.isclass(value):
        members = {*vars(value), *fields_of(value)}
        yield from (f"{name}.{method}" for method in PROTOCOLS if method in members)
        if issubclass(value, BaseException):
            yield from (f"{name} extends {base.__name__}" for base in value.__bases__)
    else:
        return
    if value in (npu.Cluster, npu.Fault, npu.DebugInfoWriter):  # those that users make
        yield from parameters_of(name, value.__init__, is_method=True)
    for member in members:
        if not member.startswith("_"):
            takes_self = inspect.isclass(value) and inspect.isfunction(vars(value).get(member))
            yield from names_in(f"{name}.{member}", getattr(value, member, None), takes_self)


def options_of(name, command):
    """Yield a line for each option of a command and of its subcommands."""
    for option in command.params:
        default = (
            ""
            if option.default is None or option.default is False
            else f", by default {option.default}"
        )
        yield from (f"{name} {flag}{default}" for flag in option.opts + option.secondary_opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from options_of(f"{name} {word}", inner)


def plugin_names(config):
    yield from (f"fixture {name}" for name in vars(plugin) if name.startswith("npu_"))
    markers = (line.partition(":")[0] for line in config.getini("markers"))
    yield from (f"marker {marker}" for marker in markers if marker.startswith("npu_"))
    yield from (
        f"pytest option {option}" for option in vars(config.option) if option.startswith("npu_")
    )


def surface(config):
    """Yield a line for everything that a user's program or command may rely on."""
    yield from names_in("npu", npu)
    yield from names_in("npu.testing", testing)
    for made in (npu.RunError(""), npu.DebugInfoWriter()):
        yield from (f"npu.{type(made).__name__}.{name}" for name in vars(made))
    for part in (result.Finding, result.Step, result.Timer):
        yield from (f"explain's {part.__name__}.{name}" for name in fields_of(part))
    for name, kind in EVENT_TYPES.items():
        own = (
            own_field
            for own_field in kind.__struct_fields__
            if not hasattr(npu.LogEvent, own_field)
        )
        yield from (f"event {name} {field}".strip() for field in ("", *own))
    yield from (f"fault {kind}" for kind in typing.get_args(Kind))
    yield from (f"variable {name}" for name in rows_by_name(Use.CORE))
    yield from options_of("npu-async", typer.main.get_command(app))
    yield from plugin_names(config)


def test_nothing_promised_is_gone_and_nothing_is_public_by_accident(request):
    promised, present = set(PROMISED.read_text().splitlines()), set(surface(request.config))
    if request.config.getoption("--update-golden"):
        promised |= present
        PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised)))
    assert sorted(promised - present) == []
    assert sorted(present - promised) == []
    assert dir(npu) == npu.__all__


@pytest.mark.parametrize("command", ["--help", "--version", "explain", "report", "trace"])
def test_help_and_the_log_commands_import_no_torch(command, tmp_path):
    words = [] if command.startswith("--") else [TESTS / "golden/uce_recovery.jsonl"]
    words += ["-o", tmp_path / "out"] if command in ("report", "trace") else []
    program = "import sys; sys.modules['torch'] = None; from npu_async.cli.main import main; main()"
    done = python("-c", program, command, *words)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
