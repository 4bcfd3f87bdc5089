"""vllm-ascend's pluggable allocator, whose segments can give their memory back."""

from collections.abc import Callable
from typing import Any

from npu_async.dropin.process.state import state
from torch_npu.npu._pools import SERVED_FUNCTIONS

# A segment's device, size and address, and a number that stands for its physical memory.
Handle = tuple[int, int, int, int]


def init_module(on_malloc: Callable[[Handle], None], on_free: Callable[[int], Handle]) -> None:
    """Make the allocator's two functions, which tell the program of each segment."""

    def my_malloc(nbytes: int, device: int, stream: int) -> int:
        address = state.session().memory.pools.reserve(nbytes)
        on_malloc((device, nbytes, address, address))
        return address

    def my_free(address: int, nbytes: int, device: int, stream: int) -> None:
        on_free(address)
        state.session().memory.pools.unreserve(address)

    SERVED_FUNCTIONS.update(my_malloc=my_malloc, my_free=my_free)


def python_create_and_map(device: int, nbytes: int, address: int, physical: int) -> None:
    state.session().memory.pools.map(address)


def python_unmap_and_release(device: int, nbytes: int, address: int, physical: int) -> None:
    state.session().memory.pools.unmap(address)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (init_module, python_create_and_map, python_unmap_and_release)
}
