"""Finds what torch_npu's Python source changes in other packages, without running any of it."""

import ast
import re

# Code generation and TorchAir's compiler do not run here, and the rest serves upstream's tests.
_NOT_READ = {"_inductor", "torchair", "npugraph_ex", "testing"}
_DOTTED = re.compile(r"\w+(\.\w+)*")


class Source:
    """One file, which knows what its imported names stand for."""

    def __init__(self, path):
        self.tree = ast.parse(path.read_bytes())
        self._imported = {}
        for node in ast.walk(self.tree):
            match node:
                case ast.Import(aliases):
                    for alias in aliases:
                        package = alias.name.partition(".")[0]
                        self._imported[alias.asname or package] = (
                            alias.name if alias.asname else package
                        )
                case ast.ImportFrom(module, aliases, 0):
                    for alias in aliases:
                        self._imported[alias.asname or alias.name] = f"{module}.{alias.name}"

    def full_name(self, node):
        """Return the dotted name of an expression, if it starts with another package's name."""
        head, dot, rest = ast.unparse(node).partition(".")
        origin = self._imported.get(head, "torch_npu")
        return None if origin.startswith("torch_npu") else origin + dot + rest

    def literal(self, node):
        """Return the items of a list that is written out, there or at the top of the file."""
        for statement in self.tree.body if isinstance(node, ast.Name) else ():
            match statement:
                case ast.Assign([ast.Name(name)], value) if name == node.id:
                    return self.literal(value)
        return node.elts if isinstance(node, ast.List) else []

    def assigned(self):
        """Yield each attribute or registry of another package that the file assigns to."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Assign(targets):
                    yield from filter(None, map(self._changed_by, targets))
                case ast.Call(ast.Name("setattr"), [owner, name, _]) if self.full_name(owner):
                    attribute = name.value if isinstance(name, ast.Constant) else "<name>"
                    yield f"{self.full_name(owner)}.{attribute}"

    def _changed_by(self, target):
        if isinstance(target, ast.Subscript):
            return self.full_name(target.value)
        return self.full_name(target) if isinstance(target, ast.Attribute) else None

    def listed(self):
        """Yield the targets in lists of pairs, each of a path within torch and its new value."""
        for node in ast.walk(self.tree):
            for pair in node.elts if isinstance(node, ast.List) else ():
                match pair:
                    case ast.Tuple([ast.Constant(str(path)), _]) | ast.List(
                        [ast.Constant(str(path)), ast.Attribute() | ast.Name()]
                    ) if _DOTTED.fullmatch(path):
                        yield f"torch.{path}"

    def redirected(self):
        """Yield the functions whose arguments `transfer_to_npu` rewrites by one of its lists."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Call(ast.Name("_device_wrapper"), [owner, names]):
                    prefix = self.full_name(owner) or ast.unparse(owner)
                    yield from (f"{prefix}.{name.value}" for name in self.literal(names))

    def registered_steps(self):
        """Yield the functions that are registered as patches, and those that each of them calls."""
        for function in self.tree.body:
            marks = map(ast.unparse, getattr(function, "decorator_list", ()))
            if any("register_patch" in mark for mark in marks):
                yield function.name
                for statement in function.body:
                    match statement:
                        case ast.Expr(ast.Call(ast.Name(name))):
                            yield name


def sources_in(package):
    """Return the package's files that may patch a program, by their paths within it."""
    paths = {path.relative_to(package): path for path in sorted(package.rglob("*.py"))}
    return {
        inner.as_posix(): Source(path)
        for inner, path in paths.items()
        if _NOT_READ.isdisjoint(inner.parts)
    }
