"""Lists the modules of a torch_npu release and their names, without running any of its code.

    python benchmarks/audit/module_tree.py FOLDER/torch_npu [FOLDER/torch_npu ...]

It prints what the emulator keeps as `upstream_tree.txt`, to let those names be imported. Give it a
release as pip installs it, which has the generated modules too, and any checkout to add to that.
"""

import argparse
import ast
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

_VENDORED_TORCHAIR = "torch_npu.dynamo.torchair"
_OWN_PACKAGES = ("torch_npu", "torchair")
# These have a private module for each op, and would make up most of the list.
_CONVERTERS = "torchair._ge_concrete_graph.ge_converter."
_NOT_ON_IMPORT = ("__main__", "TYPE_CHECKING")


class UpstreamTree:
    def __init__(self, package: Path):
        self._files, self._names = {}, {}
        for file in package.rglob("*.py"):
            parts = file.relative_to(package.parent).with_suffix("").parts
            module = _known_as(".".join(parts).removesuffix(".__init__"))
            if all(map(str.isidentifier, parts)) and not module.startswith(_CONVERTERS):
                self._files[module] = file

    def names_by_module(self):
        """Return the names that each module has. A folder counts as a module."""
        modules = set(self._files)
        while folders := {module.rpartition(".")[0] for module in modules} - modules - {""}:
            modules |= folders
        return {module: self.names_in(module) for module in sorted(modules)}

    def names_in(self, module):
        """Return what a module defines, or imports from another of torch_npu's.

        As in Python, a module that imports this one in a circle gets the names so far.
        """
        if module not in self._names and (file := self._files.get(module)):
            names = self._names[module] = set()
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            for statement in _top_level(ast.parse(file.read_bytes()).body):
                names |= self._bound_by(statement, package)
                if isinstance(statement, ast.Delete):
                    names -= set(map(ast.unparse, statement.targets))
        return {name for name in self._names.get(module, ()) if not name.startswith("__")}

    def _bound_by(self, statement, package):
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                return {name}
            case ast.Assign(targets):
                return {target.id for target in targets if isinstance(target, ast.Name)}
            case ast.AnnAssign(target=ast.Name(name), value=ast.expr()):
                return {name}
            case ast.ImportFrom(module, aliases, level):
                source = _known_as(resolve_name("." * level + (module or ""), package))
                if not source.startswith(_OWN_PACKAGES):
                    return set()
                if aliases[0].name == "*":
                    return self._exported_by(source)
                return {alias.asname or alias.name for alias in aliases}
        return set()

    def _exported_by(self, module):
        """Return the names that `import *` takes from a module."""
        file = self._files.get(module)
        for statement in ast.parse(file.read_bytes()).body if file else ():
            match statement:
                case ast.Assign([ast.Name("__all__")], ast.List(items)):
                    return {item.value for item in items if isinstance(item, ast.Constant)}
        return {name for name in self.names_in(module) if not name.startswith("_")}


def _known_as(module):
    return module.replace(_VENDORED_TORCHAIR, "torchair")


def _top_level(statements):
    """Yield the statements that run on import, with those in any branch but a script's own."""
    for statement in statements:
        if isinstance(statement, ast.Try):
            yield from _top_level([*statement.body, *statement.orelse])
        elif isinstance(statement, ast.If):
            if not any(word in ast.unparse(statement.test) for word in _NOT_ON_IMPORT):
                yield from _top_level([*statement.body, *statement.orelse])
        else:
            yield statement


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("packages", nargs="+", type=Path, metavar="package", help="torch_npu")
    tree = defaultdict(set)
    for package in map(Path.resolve, parser.parse_args().packages):
        if package.name != "torch_npu" or not (package / "__init__.py").is_file():
            parser.error(f"{package} is not torch_npu's package")
        for module, names in UpstreamTree(package).names_by_module().items():
            tree[module] |= names
    for module, names in sorted(tree.items()):
        print(module, *sorted(names))


if __name__ == "__main__":
    main()
