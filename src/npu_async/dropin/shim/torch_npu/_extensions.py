"""Steps in when torch is asked to compile an extension against CANN or torch_npu."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from npu_async import patches
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from npu_async.ops.extensions import extensions
from torch_npu.distributed._communicators import of_neighbours

_LIBRARIES = re.compile(r"-l(torch_npu|ascendcl|hccl|atb|asdops|lcal|opapi|nnopbase)$")
_HEADERS = re.compile(rb'#\s*include\s*["<](\S*/)?(torch_npu|acl|aclnn\w*|hccl|atb)[/._]')
_FLAGS = ("extra_cflags", "extra_ldflags")


def _module(name: str, functions: dict[str, Callable[..., Any]]) -> ModuleType:
    """Return an extension module that has these functions, and refuses any other."""

    def missing(function: str) -> NoReturn:
        raise NotEmulatedError(f"{function} of the CANN extension {name!r}")

    module = ModuleType(name)
    vars(module).update(functions, __getattr__=missing)
    return module


def _serving(compile_extension: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's compiler of extensions, to give the emulated one where CANN is needed."""
    device: Any = SimpleNamespace(neighbours=of_neighbours, point_into=storages.point_into)

    @functools.wraps(compile_extension)
    def serve(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(compile_extension).bind(*args, **kwargs)
        given, name = call.arguments, call.arguments["name"]
        sources = [given["sources"]] if isinstance(given["sources"], str) else given["sources"]
        includes = any(_HEADERS.search(Path(source).read_bytes()) for source in sources)
        links = any(_LIBRARIES.match(flag) for key in _FLAGS for flag in given[key] or ())
        if (includes or links) and (functions := extensions(device).get(name)):
            return _module(name, functions)
        if includes:
            raise NotEmulatedError(f"the CANN extension {name!r}")
        for key in _FLAGS:  # plain C++, which needs none of the libraries that it names
            given[key] = [flag for flag in given[key] or () if not _LIBRARIES.match(flag)]
        return compile_extension(*call.args, **call.kwargs)

    return serve


def serve_extensions() -> None:
    """Step in at each later compilation of an extension."""
    # It is not imported here, as it brings setuptools along.
    patches.wrap("torch.utils.cpp_extension:_jit_compile", _serving, lazily=True)
