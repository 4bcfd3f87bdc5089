"""Says whether a script could tell that torch was imported before it began.

If it could not, it may run in a fork of the command, which saves it seconds. A script that does
anything else first might set a variable that torch reads as it loads, and so gets a new Python.
"""

import ast
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from npu_async.autoload import AUTOLOAD_VARIABLE


def imports_torch_first(script: Path) -> bool:
    """Return whether the script imports torch, after nothing but NumPy and standard modules."""
    if AUTOLOAD_VARIABLE in os.environ or _hides_a_loaded_module(script.resolve().parent):
        return False
    for name in _leading_imports(script):
        package = name.partition(".")[0]
        if package == "torch":
            return True
        if package not in sys.stdlib_module_names and package != "numpy":
            return False
    return False


def _hides_a_loaded_module(folder: Path) -> bool:
    """Return whether a module beside the script has the name of one that this process has."""
    paths = (*folder.glob("*.py"), *(path.parent for path in folder.glob("*/__init__.py")))
    return any(path.stem in sys.modules for path in paths if path.stem != "__main__")


def _leading_imports(script: Path) -> Iterator[str]:
    """Yield the modules that the script imports before its first other statement."""
    try:
        module = ast.parse(script.read_bytes())
    except (SyntaxError, ValueError, OSError):  # Python itself says what is wrong with it.
        return
    has_a_docstring = ast.get_docstring(module) is not None
    for statement in module.body[1:] if has_a_docstring else module.body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module
        else:
            return
