"""Writes docs/python-api.md from the public names' signatures and docstrings.

It reads the source, since the text of a type at run time differs between Pythons.
"""

import ast
import enum
import functools
import inspect
import textwrap

import npu_async as npu
from npu_async import testing

MARKER = "<!-- `make golden` writes the rest from the source. -->\n"
MADE_BY_USERS = ("Cluster", "DebugInfoWriter")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def definition_of(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature_of(node, function, name=None):
    """Write how a function is called, or for a property its name and type."""
    returns = ast.unparse(node.returns).replace("'", "")
    if not inspect.isroutine(function) or isinstance(function, functools.cached_property):
        return f"{node.name}: {returns}"
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    wait = "await " if isinstance(node, ast.AsyncFunctionDef) else ""
    result = "" if returns == "None" else f" -> {returns}"
    return f"{wait}{name or node.name}{inspect.Signature(parameters)}{result}"


def members_of(node, kind):
    """Yield a list item for each public field, property and method of a class."""
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
            yield f"- `{member.target.id}: {ast.unparse(member.annotation)}`"
        elif isinstance(member, FUNCTIONS) and not member.name.startswith("_"):
            if any(
                ast.unparse(decorator).endswith("setter") for decorator in member.decorator_list
            ):
                continue
            text = " ".join((ast.get_docstring(member) or "").split())
            signature = signature_of(member, getattr(kind, member.name))
            yield f"- `{signature}`: {text}" if text else f"- `{signature}`"


def section_of(name, value):
    """Yield the paragraphs on one public name."""
    node = definition_of(value)
    yield f"### {name}"
    if isinstance(node, FUNCTIONS):
        yield f"```text\n{signature_of(node, value)}\n```"
    elif name in MADE_BY_USERS:
        signature = signature_of(definition_of(value.__init__), value.__init__, name)
        yield f"```text\n{signature}\n```"
    yield ast.get_docstring(node)
    if isinstance(value, enum.EnumMeta):
        yield ", ".join(f"`{member}`" for member in value.__members__)
    elif isinstance(node, ast.ClassDef):
        yield "\n".join(members_of(node, value))


def paragraphs():
    for module in (npu, testing):
        yield f"## {module.__name__}"
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield from filter(None, section_of(name, value))


def rewritten(page):
    return page.partition(MARKER)[0] + MARKER + "\n" + "\n\n".join(paragraphs()) + "\n"
