"""Collectives written once, for the emulator and for torch.distributed: the names are the same.

Run as a script, this gives gloo's results.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

SIZE = 3
OPS = ["SUM", "PRODUCT", "MAX", "MIN"]
DTYPES = [torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8, torch.float16]


def cases(rank, put):
    """Yield each call's name, method, args and kwargs, and the tensors to compare after it.

    `put` moves a tensor to the rank's device.
    """
    generator = torch.Generator().manual_seed(rank)

    def data(*shape, dtype=torch.float32):
        # Small whole numbers, so that the order of a sum cannot matter.
        return put(torch.randint(1, 5, shape, generator=generator).to(dtype))

    for op_name in OPS:
        op = getattr(dist.ReduceOp, op_name)
        for dtype in DTYPES:
            x = data(2, 5, dtype=dtype)
            yield f"all_reduce {op_name} {dtype}", "all_reduce", (x, op), {}, [x]
        x = data(4)
        yield f"reduce {op_name}", "reduce", (x, 1, op), {}, [x] if rank == 1 else []
        out = data(2)
        yield f"rs_tensor {op_name}", "reduce_scatter_tensor", (out, data(2 * SIZE), op), {}, [out]
        out, parts = data(2, 2), [data(2, 2) for _ in range(SIZE)]
        yield f"rs {op_name}", "reduce_scatter", (out, parts, op), {}, [out]
    x = put(torch.randn(1000, generator=generator))
    yield "all_reduce rounded", "all_reduce", (x,), {}, [x]
    x = data(6)
    yield "all_reduce AVG rounded", "all_reduce", (x, dist.ReduceOp.AVG), {}, [x]
    x = put(torch.tensor([rank == 0, False, True]))
    yield "all_reduce bool", "all_reduce", (x,), {}, [x]
    xs = [data(3), data(2, 2)]
    yield "all_reduce_coalesced", "all_reduce_coalesced", (xs,), {}, xs
    x = data(3, dtype=torch.float64)
    yield "broadcast", "broadcast", (x, 2), {}, [x]
    outs = [data(2, 3) for _ in range(SIZE)]
    yield "all_gather", "all_gather", (outs, data(2, 3)), {}, outs
    out = data(2 * SIZE, 3)
    yield "all_gather_into_tensor", "all_gather_into_tensor", (out, data(2, 3)), {}, [out]
    outs = [data(4) for _ in range(SIZE)] if rank == 1 else None
    yield "gather", "gather", (data(4), outs), {"dst": 1}, outs or []
    out, parts = data(4), [data(4) for _ in range(SIZE)] if rank == 2 else None
    yield "scatter", "scatter", (out, parts), {"src": 2}, [out]
    out = data(2 * SIZE, 2)
    yield "all_to_all_single", "all_to_all_single", (out, data(2 * SIZE, 2)), {}, [out]
    sends, receives = [rank + 2 * j for j in range(SIZE)], [j + 2 * rank for j in range(SIZE)]
    out = data(sum(receives), 2)
    arguments = (out, data(sum(sends), 2), receives, sends)
    yield "all_to_all_single splits", "all_to_all_single", arguments, {}, [out]
    outs = [data(2) for _ in range(SIZE)]
    yield "all_to_all", "all_to_all", (outs, [data(2) for _ in range(SIZE)]), {}, outs
    x = data(5)
    if rank != 1:
        yield "p2p", "send" if rank == 0 else "recv", (x, 2 - rank), {}, [x]


def _gloo_rank(rank, folder):
    """Run every case as one rank of a gloo group, and save the results in the folder."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SIZE)
    results = {}
    for name, method, args, kwargs, outputs in cases(rank, lambda tensor: tensor):
        getattr(dist, method)(*args, **kwargs)
        results[name] = outputs
    dist.barrier()
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(_gloo_rank, (sys.argv[1],), SIZE, start_method="fork")
