"""Steps in when torch is asked to compile an extension against CANN or torch_npu."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import wrapt

from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from npu_async.ops.extensions import extensions
from torch_npu.distributed._communicators import of_neighbours

_LIBRARIES = re.compile(r"-l(torch_npu|ascendcl|hccl|atb|asdops|lcal|opapi|nnopbase)$")
_HEADERS = re.compile(rb'#\s*include\s*["<](\S*/)?(torch_npu|acl|aclnn\w*|hccl|atb)[/._]')
_FLAGS = ("extra_cflags", "extra_ldflags")


def _module(name: str, functions: dict[str, Callable[..., Any]]) -> ModuleType:
    def missing(function: str) -> NoReturn:
        raise NotEmulatedError(f"{function} of the CANN extension {name!r}")

    module = ModuleType(name)
    vars(module).update(functions, __getattr__=missing)
    return module


def _serving(compile_extension: Callable[..., Any]) -> Callable[..., Any]:
    device: Any = SimpleNamespace(neighbours=of_neighbours, point_into=storages.point_into)

    @functools.wraps(compile_extension)
    def serve(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(compile_extension).bind(*args, **kwargs)
        given, name = call.arguments, call.arguments["name"]
        sources = [given["sources"]] if isinstance(given["sources"], str) else given["sources"]
        includes = any(_HEADERS.search(Path(each).read_bytes()) for each in sources)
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
    def patch(module: Any) -> None:
        module._jit_compile = _serving(module._jit_compile)

    # Not imported here, as it brings setuptools along.
    wrapt.register_post_import_hook(patch, "torch.utils.cpp_extension")
