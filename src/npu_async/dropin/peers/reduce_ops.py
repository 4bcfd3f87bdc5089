"""Says which reduction a kernel of c10d has been given."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from npu_async.dropin.shapes.storages import computing

OPS: Any = dist.ReduceOp.RedOpType
_INPUTS = (6, 3)
_BY_RESULT = {9: "SUM", 4: "AVG", 18: "PRODUCT", 3: "MIN", 6: "MAX", 2: "BAND", 7: "BOR", 5: "BXOR"}
_IN_USE = threading.Lock()


def unboxed(reduce_op: Any) -> Any:
    """Return the kind of a boxed `ReduceOp`.

    Older torch shows Python nothing of it. There gloo applies it to two numbers, through the
    device's kernel, which is still torch's own, and the result tells.
    """
    if hasattr(reduce_op, "op"):
        return OPS(reduce_op.op())
    dispatcher: Any = torch._C
    key = dispatcher.DispatchKeySet(dispatcher.DispatchKey.PrivateUse1)
    all_reduce = functools.partial(torch.ops.c10d.allreduce_.default.redispatch, key)
    with _IN_USE, computing():
        tensors = [torch.tensor([number]) for number in _INPUTS]
        works = [
            all_reduce([tensor], group.boxed(), reduce_op, None, timeout=-1)[1]
            for tensor, group in zip(tensors, _pair_of_groups(), strict=True)
        ]
        for work in works:
            work.wait()
        return getattr(OPS, _BY_RESULT[int(tensors[0])])


@functools.cache
def _pair_of_groups() -> list[Any]:
    """Return both ranks of one gloo group, each of which serves the device's kernels."""
    store = dist.HashStore()
    c10d: Any = dist

    def connect(rank: int) -> Any:
        group, gloo = c10d.ProcessGroup(store, rank, 2), c10d.ProcessGroupGloo(store, rank, 2)
        group._register_backend(torch.device("npu"), c10d.ProcessGroup.BackendType.GLOO, gloo)
        return group

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(connect, range(2)))
