"""Functions of other libraries for which `transfer_to_npu` leaves CUDA unavailable.

They have NPU code of their own, which a pretended CUDA would hide. The list is torch_npu's.
"""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from npu_async import patches
from npu_async.patches.transfer_rows import EXEMPT_FUNCTIONS


def exempt_libraries(cuda_is_available: Callable[[], bool]) -> None:
    """Have those functions see this `torch.cuda.is_available`, once their modules are imported."""

    def without_pretence(function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        with patches.assign("torch.cuda:is_available", cuda_is_available):
            return function(*args, **kwargs)

    def exempt(function: Callable[..., Any]) -> object:
        return wrapt.FunctionWrapper(function, without_pretence)  # a cached one keeps its methods

    def exempt_later(target: str, _library: object) -> None:
        patches.wrap(target, exempt, lazily=True)

    # As on hardware, a module that takes a function by name while its library loads gets it plain.
    for target in EXEMPT_FUNCTIONS.targets.split():
        hook = functools.partial(exempt_later, target)
        patches.call("wrapt:register_post_import_hook", hook, target.partition(".")[0])
