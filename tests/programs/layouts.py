"""Small training jobs in each kind of parallelism, for runs in which few ranks stand for all."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import torch_npu  # noqa: F401

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH, TOKENS, STEPS = 1024, 2048, 3


def own_group(stride, size):
    """Make the groups of `size` ranks that lie `stride` apart, and return this rank's."""
    own = None
    for first in range(RANKS):
        if first // stride % size == 0:
            ranks = [first + place * stride for place in range(size)]
            group = dist.new_group(ranks)
            own = group if RANK in ranks else own
    return own


def activations():
    return torch.empty(TOKENS, WIDTH, device="npu")


def train(step, replicas=None):
    """Call `step` with a layer, and sum that layer's gradient over its replicas."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False, device="npu")
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS):
        step(layer)
        dist.all_reduce(layer.weight.grad, group=replicas)
        optimizer.step()
        optimizer.zero_grad()


def data():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).npu()
    replica = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        replica(activations()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def tensor():
    """Groups of four, in each of which only the first rank has the batch."""
    shards, replicas = own_group(1, 4), own_group(4, RANKS // 4)

    def step(layer):
        batch = [TOKENS if dist.get_rank(shards) == 0 else None]
        dist.broadcast_object_list(batch, group_src=0, group=shards)
        partial = layer(torch.empty(batch[0], WIDTH, device="npu"))
        dist.all_reduce(partial.detach(), group=shards)
        partial.sum().backward()

    train(step, replicas)


def pipeline(group="own"):
    """Four stages, of which the last has the most work, and four micro-batches."""
    stride = RANKS // 4
    stages = own_group(stride, 4) if group == "own" else None
    stage, replicas = RANK // stride, own_group(1, stride)

    def received(source):
        dist.recv(buffer := activations(), source, stages)
        return buffer

    def step(layer):
        passes = []
        for _ in range(4):
            given = (received(RANK - stride) if stage else activations()).requires_grad_()
            result = layer(given) if stage < 3 else layer(layer(given))
            passes.append((given, result))
            if stage < 3:
                dist.send(result.detach(), RANK + stride, stages)
        for given, result in passes:
            result.backward(received(RANK + stride) if stage < 3 else activations())
            if stage:
                dist.send(given.grad, RANK - stride, stages)

    train(step, replicas)


def context():
    """A causal ring of four, in which a rank skips the blocks that come after its own."""
    ring = own_group(1, 4)
    place, first = RANK % 4, RANK - RANK % 4

    def step(layer):
        block = activations()
        total = layer(block)
        for turn in range(1, 4):
            following = activations()
            send = dist.P2POp(dist.isend, block, first + (place + 1) % 4, ring)
            receive = dist.P2POp(dist.irecv, following, first + (place - 1) % 4, ring)
            for work in dist.batch_isend_irecv([send, receive]):
                work.wait()
            block = following
            if turn <= place:
                total = total + layer(block)
        total.sum().backward()

    train(step)


def expert():
    """Eight experts, one on each rank of a group, with the counts of tokens exchanged first."""
    experts, replicas = own_group(1, 8), own_group(8, RANKS // 8)

    def step(layer):
        tokens = activations()
        chosen = (tokens @ torch.empty(WIDTH, 8, device="npu")).topk(1).indices.flatten()
        counts = torch.bincount(chosen, minlength=8)
        dist.all_to_all_single(coming := torch.empty_like(counts), counts, group=experts)
        sent, received = counts.tolist(), coming.tolist()
        routed = torch.empty(sum(received), WIDTH, device="npu")
        dist.all_to_all_single(routed, tokens[chosen.argsort()], received, sent, experts)
        result = layer(routed)
        dist.all_to_all_single(tokens, result.detach(), sent, received, experts)
        result.sum().backward()

    train(step, replicas)


def pairs():
    """Each rank's only replica is half the job away, and the job ends on a call of that pair."""
    train(lambda layer: layer(activations()).sum().backward(), own_group(RANKS // 2, 2))
    torch.npu.synchronize()


def odd_ones():
    """The last rank's gradient is too long, and some ranks in the middle have a group more."""
    _, replicas = own_group(1, 2), own_group(2, RANKS // 2)
    dist.new_group(range(20, 24))
    weight = torch.zeros(4 + (RANK == RANKS - 1), device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(STEPS):
        weight.sum().backward()
        dist.all_reduce(weight.grad, group=replicas)
        optimizer.step()


def values():
    """What the small collectives of a program give when most of its ranks are played."""
    number = torch.tensor([RANK, 1], device="npu")
    dist.all_gather_into_tensor(numbers := number.new_empty(RANKS, 2), number)
    assert numbers.tolist() == [[rank, 1] for rank in range(RANKS)]
    dist.all_reduce(number)
    assert number.tolist() == [sum(range(RANKS)), RANKS]
    dist.all_reduce(mean := torch.tensor(3.0, device="npu"), dist.ReduceOp.AVG)
    assert mean.item() == 3
    dist.all_gather_object(names := [None] * RANKS, "same")
    assert names == ["same"] * RANKS
    dist.broadcast_object_list(word := [f"from {RANK}"], src=5)
    assert word == ["from 5"]
    dist.broadcast(loss := torch.tensor(float("nan"), device="npu"), src=6)
    assert loss.isfinite()
    shares = torch.arange(RANKS, device="npu")
    dist.reduce_scatter_tensor(share := shares.new_empty(1), shares)
    assert share.item() == RANK * RANKS
    uneven = [torch.empty(rank % 3 + 1, device="npu") for rank in range(RANKS)]
    dist.all_gather(uneven, torch.ones(RANK % 3 + 1, device="npu"))
    assert all(part.isfinite().all() for part in uneven[:3])
    send = dist.P2POp(dist.isend, activations(), (RANK + 1) % RANKS)
    receive = dist.P2POp(dist.irecv, activations(), (RANK - 1) % RANKS)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    assert torch.npu.current_device() == RANK % 8


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
