"""Reads C++ as nested tokens: enough to find a file's functions, constants and statements."""

import functools
import re
from typing import NamedTuple

_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*#(?:\\\n|[^\n])*", re.DOTALL | re.MULTILINE)
_TOKEN = re.compile(
    r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\])'|\w+(?:\s*::\s*\w+)*|->|&&|\|\||[=!<>]=|\S)"""
)
_TEXT_OR_IGNORED = re.compile(rf'("(?:\\.|[^"\\\n])*")|{_IGNORED.pattern}', _IGNORED.flags)


class Group(NamedTuple):
    """The tokens between a pair of brackets."""

    bracket: str
    tokens: tuple


class Function(NamedTuple):
    parameters: tuple  # the tokens of each
    body: tuple

    @property
    def parameter_names(self):
        declared = (split(tokens, "=")[0] for tokens in self.parameters)
        return [
            next(t for t in reversed(tokens) if isinstance(t, str)) for tokens in declared if tokens
        ]


class Source(NamedTuple):
    functions: dict  # the overloads of each name
    constants: dict  # the tokens of each one's value


class Branch(NamedTuple):
    """An `if`, or with no condition a loop, whose body may or may not run."""

    condition: tuple
    then: tuple
    otherwise: tuple = ()


class Switch(NamedTuple):
    subject: tuple
    body: tuple


class Label(NamedTuple):
    value: tuple  # empty for `default`


class Plain(NamedTuple):
    tokens: tuple


def is_group(token, bracket):
    return isinstance(token, Group) and token.bracket == bracket


def unqualified(name):
    return name.rpartition(":")[2].strip()


def split(tokens, separator):
    """Return the parts between separators. Commas within a template's arguments do not count."""
    parts, depth = [[]], 0
    for before, token in zip((None, *tokens), tokens, strict=False):
        if token == "<" and separator == "," and _is_a_template(before):
            depth += 1
        elif token == ">" and depth:
            depth -= 1
        if token == separator and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return [tuple(part) for part in parts]


def _is_a_template(name):
    return isinstance(name, str) and unqualified(name) in ("tuple", "array", "map", "pair")


def names_in(tokens):
    """Yield every word, at any depth."""
    for token in tokens:
        if isinstance(token, Group):
            yield from names_in(token.tokens)
        else:
            yield token


def tokens_of(text):
    stack = [("", [])]
    for token in _TOKEN.findall(_TEXT_OR_IGNORED.sub(lambda found: found[1] or " ", text)):
        if token in ("(", "{", "["):
            stack.append((token, []))
        elif token not in (")", "}", "]"):
            stack[-1][1].append(token)
        elif len(stack) > 1:
            bracket, tokens = stack.pop()
            stack[-1][1].append(Group(bracket, tuple(tokens)))
    # Both sides of an `#if` are read, and each may open a bracket that is closed only once.
    return tuple(token for _, tokens in stack for token in tokens)


@functools.cache
def read_source(path):
    source = Source({}, {})
    _add_definitions(tokens_of(path.read_text(encoding="utf-8", errors="replace")), source)
    return source


def _add_definitions(tokens, source):
    head = []
    for token in tokens:
        if token == ";":
            if "=" in head[1:]:
                at = head.index("=")
                source.constants[head[at - 1]] = tuple(head[at + 1 :])
            head = []
        elif not is_group(token, "{") or "=" in head:
            head.append(token)
        else:
            if len(head) > 1 and is_group(head[-1], "(") and isinstance(head[-2], str):
                function = Function(tuple(split(head[-1].tokens, ",")), token.tokens)
                source.functions.setdefault(unqualified(head[-2]), []).append(function)
            elif "namespace" in head or "extern" in head:
                _add_definitions(token.tokens, source)
            elif head:
                source.constants[head[-1]] = (token,)
            head = []


@functools.cache
def statements_of(tokens):
    statements, at = [], 0
    while at < len(tokens):
        found, at = _statement_at(tokens, at)
        statements += found
    return tuple(statements)


def _statement_at(tokens, at):
    """Return the statements that the one at this place holds, and the place after it."""
    if at >= len(tokens):
        return (), at
    first = tokens[at]
    if is_group(first, "{"):
        return statements_of(first.tokens), at + 1
    if first in ("case", "default") and ":" in tokens[at:]:
        end = tokens.index(":", at)
        return (Label(tokens[at + 1 : end]),), end + 1
    if first in ("if", "for", "while", "switch") and is_group(tokens[at + 1], "("):
        body, after = _statement_at(tokens, at + 2)
        if first == "switch":
            return (Switch(tokens[at + 1].tokens, body),), after
        if first != "if":
            return (Branch((), body),), after
        otherwise = ()
        if tokens[after : after + 1] == ("else",):
            otherwise, after = _statement_at(tokens, after + 1)
        return (Branch(tokens[at + 1].tokens, body, otherwise),), after
    end = tokens.index(";", at) if ";" in tokens[at:] else len(tokens)
    return (Plain(tokens[at:end]),), end + 1
