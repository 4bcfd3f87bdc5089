"""Programs whose graphs and pools meet collectives, faults or their own mistakes."""

import atexit
import os

import acl
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from rank_kit import RANK, SIZE, join, main, ones, raises, recover, say, summed

from torch_npu import _sleep_allocator

npu = torch.npu


def captured(function):
    graph = npu.NPUGraph()
    with npu.graph(graph):
        result = function()
    return graph, result


def collectives():
    join()
    x, gathered = ones(2), ones(2 * SIZE)

    def step():
        dist.all_gather_into_tensor(gathered, x + RANK)
        return functional.all_reduce(x, "sum", dist.group.WORLD) * 1

    graph, total = captured(step)
    for value in (5, 7):
        x.fill_(value)
        graph.replay()
        assert total.tolist() == [value * SIZE] * 2
        assert gathered.tolist() == [value, value, value + 1, value + 1]

    def in_a_task_group():
        npu.graph_task_group_begin(npu.current_stream())
        with raises("507009"):
            dist.all_reduce(x)
        npu.graph_task_group_end(npu.current_stream())

    captured(in_a_task_group)
    with raises("107025.*Call wait"):
        captured(lambda: dist.all_reduce(x, async_op=True))
    assert summed() == SIZE


def summing_graph():
    x = ones()

    def step():
        total = x * 1
        dist.all_reduce(total)
        return total + 1

    return x, *captured(step)


def replays_a_sum():
    join()
    _x, graph, _total = summing_graph()
    graph.replay()
    npu.synchronize()


def recovers_from_a_fault_in_a_replay():
    hosts = join()
    x, graph, total = summing_graph()
    graph.replay()
    assert total[0].item() == SIZE + 1
    graph.replay()
    if RANK == 1:
        with raises("SUSPECT REMOTE ERROR"):
            npu.synchronize()
    dist.barrier(hosts)
    recover(hosts)
    x.fill_(2)
    graph.replay()
    assert total[0].item() == 2 * SIZE + 1
    recover(hosts, rebuild_link=True)
    with raises("captured again"):
        graph.replay()


def moves_a_weight(memory):
    layer, x = torch.nn.Linear(4, 2, bias=False).npu().requires_grad_(False), ones()
    layer.weight.fill_(1)
    graph, y = captured(lambda: layer(x))
    fresh = layer.weight.clone()
    layer.weight.data = fresh
    if memory == "reused":
        ones(8)
    graph.replay()
    say(y.tolist())


def reads_a_result_on_another_stream():
    x = ones()
    graph, y = captured(lambda: x * 2)
    with npu.stream(npu.Stream()):
        graph.replay()
    y.sum()


def uses_a_temporary_before_its_work_is_over():
    def step():
        total = ones()
        work = dist.all_reduce(total, async_op=True)
        total.add(10)
        work.wait()

    captured(step)[0].replay()


def replays_two_graphs_of_one_pool_at_once():
    first, second = npu.NPUGraph(), npu.NPUGraph()
    with npu.graph(first):
        ones().neg()
    with npu.graph(second, first.pool()):
        ones().abs()
    first.replay()
    with npu.stream(npu.Stream()):
        second.replay()


def fills_an_input_behind_an_external_wait(records_on_that_stream=False):
    x, event, filling = ones(), npu.ExternalEvent(), npu.Stream()
    graph, _y = captured(lambda: (event.wait(), x.exp()))
    graph.replay()
    with npu.stream(filling):
        x.zero_()
    event.record(filling if records_on_that_stream else npu.Stream())


def updates_with_a_tensor_and_frees_it():
    x, y, stream = ones(), ones(), npu.current_stream()

    def grouped():
        npu.graph_task_group_begin(npu.current_stream())
        torch.sin(x, out=y)
        return npu.graph_task_group_end(npu.current_stream())

    graph, handle = captured(grouped)
    other = ones()
    npu.graph_task_update_begin(stream, handle)
    torch.sin(other, out=y)
    npu.graph_task_update_end(stream)
    del other
    _others = [ones() for _ in range(20)]
    graph.replay()


def races():
    join()
    fills_an_input_behind_an_external_wait(records_on_that_stream=True)
    npu.synchronize()
    say("ordered")
    for program in (
        reads_a_result_on_another_stream,
        uses_a_temporary_before_its_work_is_over,
        replays_two_graphs_of_one_pool_at_once,
        updates_with_a_tensor_and_frees_it,
        fills_an_input_behind_an_external_wait,
    ):
        program()
        npu.synchronize()


def forgets_to_record():
    event = npu.ExternalEvent()
    graph, _ = captured(event.wait)
    graph.replay()
    npu.synchronize()


def exits_within_a_capture():
    npu.set_stream(npu.Stream())
    graph = npu.NPUGraph()
    graph.capture_begin()
    ones()
    atexit.register(lambda: graph)


def captures_with_the_second_queue_level():
    assert os.environ["TASK_QUEUE_ENABLE"] == "2"
    with raises("Do not support TASK_QUEUE_ENABLE = 2"):
        captured(ones)


def trains_in_a_graph():
    model, x = torch.nn.Linear(4, 1).npu(), ones()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(x).sum().backward()
        optimizer.step()

    graph, _ = captured(step)
    for number in range(1, 5):
        graph.replay()
        npu.synchronize()
        say("step", number)


def infers_in_a_graph():
    model, x = torch.nn.Linear(4, 1).npu().requires_grad_(False), ones()
    model(x).tolist()
    say("step 1")
    graph, y = captured(lambda: model(x))
    for number in range(2, 5):
        graph.replay()
        y.tolist()
        say("step", number)


class Sleeper:
    """Uses the allocator that is served for vllm-ascend, as that does."""

    def __init__(self):
        self.handles, self.saved = {}, {}
        _sleep_allocator.init_module(self._note_segment, self.handles.pop)
        self.pool = npu.MemPool(npu.NPUPluggableAllocator(None, "my_malloc", "my_free").allocator())

    def _note_segment(self, handle):
        _, _, address, _ = handle
        self.handles[address] = handle

    def sleep(self, saves):
        for address, handle in self.handles.items():
            if saves:
                copy = self.saved[address] = torch.empty(handle[1], dtype=torch.uint8)
                assert acl.rt.memcpy(copy.data_ptr(), len(copy), address, len(copy), 2) == 0
            _sleep_allocator.python_unmap_and_release(*handle)

    def wake_up(self):
        for address, handle in self.handles.items():
            _sleep_allocator.python_create_and_map(*handle)
            if (copy := self.saved.pop(address, None)) is not None:
                assert acl.rt.memcpy(address, len(copy), copy.data_ptr(), len(copy), 1) == 0


def sleeps():
    sleeper = Sleeper()
    with npu.use_mem_pool(sleeper.pool):
        weight = ones() * 3
    graph, y = captured(lambda: weight + 1)
    free, _ = npu.mem_get_info()
    for saves, expected in ((True, 4), (False, 1)):
        sleeper.sleep(saves)
        assert npu.mem_get_info()[0] - free == 2 << 20
        sleeper.wake_up()
        graph.replay()
        assert y.tolist() == [expected] * 4

    with npu.use_mem_pool(sleeper.pool):
        _cache = torch.empty(40 << 30, dtype=torch.uint8, device="npu")
    sleeper.sleep(saves=False)
    _other = torch.empty(40 << 30, dtype=torch.uint8, device="npu")
    sleeper.handles = dict(reversed(sleeper.handles.items()))
    address = next(iter(sleeper.handles))
    assert acl.rt.memcpy(address, 4, address + 4, 4, 3) != 0
    with raises("207001"):
        sleeper.wake_up()
    with raises("507035"):
        (weight + 1).tolist()


if __name__ == "__main__":
    main(globals())
