"""The stub and the protocols that mypy checks say the same as the built native module.

mypy's stubtest cannot read the signature of a pybind11 function, so these tests read the one that
pybind11 writes into each docstring.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest

from npu_async.dropin.native import hooks
from npu_async.dropin.native.load import native

STUB = ast.parse(Path(hooks.__file__).with_name("module.pyi").read_text())
PROTOCOLS = ast.parse(Path(hooks.__file__).read_text())
PROTOCOL_OF = {
    "state": "StateHooks",
    "hints": "HintHooks",
    "rules": "RuleHooks",
    "shapes": "ShapeHooks",
    **{
        name: inspect.get_annotations(member.fget)["return"].__name__
        for name, member in vars(hooks.CoreHooks).items()
        if isinstance(member, property)
    },
}
# These are applied in turn to the types of both sides, to leave one spelling of each.
RESPELLINGS = {
    r"(\w+(\.|::))+": "",
    r"SupportsInt( \| SupportsIndex)?": "int",
    r"Optional\[(.*)\]": r"\1 | None",
    r"\bClock\b": "dict[Lane, int]",
    r"\bLane\b": "tuple[int, int]",
    r"\bSequence\b": "list",
    r"\bMapping\b": "dict",
    r"\bStorage(Base)?\b": "UntypedStorage",
    r"\b(\w+Hooks|BeforeOp)\b": "object",
}
PYTHON_TYPE_OF = {
    "void": "None",
    "bool": "bool",
    **dict.fromkeys(("int", "int64_t", "uint64_t", "uintptr_t"), "int"),
    "std::optional<int64_t>": "int | None",
    "std::optional<std::string>": "str | None",
    "Text": "str",
    "at::Tensor": "Tensor",
    "Source": "str | None",
    "Ints": "Sequence[int]",
    "Spans": "Sequence[Span]",
    "Tensors": "Sequence[Tensor]",
    "Stats": "Mapping[str, int]",
    "Deferred": "Callable[[], str | None]",
    "HostArguments": "list[Any]",
    "c10d::ReduceOp*": "ReduceOp | None",
    "std::shared_ptr<Download>": "Download",
    "std::shared_ptr<Task>": "'Task'",
    "std::optional<std::shared_ptr<Capture>>": "'Capture | None'",
    "std::optional<c10::Storage>": "UntypedStorage | None",
}


def definitions(scope, kind):
    return {node.name: node for node in scope.body if isinstance(node, kind)}


def names_declared_in(scope):
    fields = {node.target.id for node in scope.body if isinstance(node, ast.AnnAssign)}
    return fields | set(definitions(scope, (ast.FunctionDef, ast.ClassDef)))


def parameters_of(function):
    return [
        parameter
        for parameter in (*function.args.posonlyargs, *function.args.args)
        if parameter.arg != "self"
    ]


def respelled(text):
    for pattern, replacement in RESPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


def declared_types(function):
    """Return the types of a stub's parameters, and then that of its result."""
    nodes = [*(parameter.annotation for parameter in parameters_of(function)), function.returns]
    return [respelled(ast.unparse(node)) for node in nodes]


def built_types(function):
    """Return the types of a pybind11 function's parameters, and then that of its result."""
    parameters, result = re.match(r"\w+\((.*)\) -> (.*)", function.__doc__).groups()
    types = re.split(r"(?:, |^)arg\d+: ", parameters)[1:]
    return [respelled(text) for text in (*types, result)]


def python_type_of(cpp_type):
    plain = cpp_type.removeprefix("const ").removesuffix("&")
    return PYTHON_TYPE_OF.get(plain, plain)


def test_the_stub_declares_all_that_the_module_has_and_no_more():
    built = {name for name in vars(native) if not name.startswith("__")}
    assert names_declared_in(STUB) == built


def test_each_function_has_the_types_that_the_stub_gives_it():
    functions = definitions(STUB, ast.FunctionDef)
    declared = {name: declared_types(function) for name, function in functions.items()}
    assert declared == {name: built_types(getattr(native, name)) for name in functions}


@pytest.mark.parametrize("name", definitions(STUB, ast.ClassDef))
def test_each_class_has_the_members_that_the_stub_gives_it(name):
    declared, built = definitions(STUB, ast.ClassDef)[name], getattr(native, name)
    of_every_class = ("__doc__", "__module__", "__init__", "_pybind11_conduit_v1_")
    assert names_declared_in(declared) - {"__init__"} == vars(built).keys() - of_every_class
    for method in definitions(declared, ast.FunctionDef).values():
        member = getattr(built, method.name)
        if not isinstance(member, property):
            types = built_types(member)
            if "(self: " not in member.__doc__:
                del types[0]
            assert declared_types(method) == types


def test_there_is_a_protocol_for_each_object_with_hooks():
    assert native.hook_signatures().keys() == PROTOCOL_OF.keys()


@pytest.mark.parametrize("owner", PROTOCOL_OF)
def test_a_protocol_has_the_methods_that_the_native_side_calls(owner):
    protocol = definitions(PROTOCOLS, ast.ClassDef)[PROTOCOL_OF[owner]]
    declared = {}
    for name, method in definitions(protocol, ast.FunctionDef).items():
        parameters = [ast.unparse(parameter) for parameter in parameters_of(method)]
        result = ast.unparse(method.returns)
        declared[name] = parameters, "None" if result == "object" else result  # C++ drops it
    called = {}
    for name, signature in native.hook_signatures()[owner].items():
        result, listed = re.fullmatch(r"(.+?)\((.*)\)", signature).groups()
        pairs = (parameter.rsplit(" ", 1) for parameter in listed.split(", ") if parameter)
        parameters = [f"{word}: {python_type_of(cpp_type)}" for cpp_type, word in pairs]
        called[name] = parameters, python_type_of(result)
    assert declared == called
