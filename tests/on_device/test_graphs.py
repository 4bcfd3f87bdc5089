"""Graphs of one process. Those with collectives or faults are in dropin/test_graph_jobs.py."""

import contextlib
import copy
import threading

import pytest
import torch
from operator_cases import CASES, check
from torch import nn
from torch.testing import assert_close

import torch_npu

npu = torch.npu
MIB = 1 << 20


def ones(*shape):
    return torch.ones(shape or (4,), device="npu")


def captured(function, **options):
    """Return a graph of a function, and what the function returned."""
    graph = npu.NPUGraph()
    with npu.graph(graph, **options):
        result = function()
    return graph, result


def refused(code):
    return pytest.raises(RuntimeError, match=f"error code is {code}")


def test_a_graph_runs_only_when_replayed_and_reads_its_inputs_anew(either_way):
    x, total, resized = ones(), torch.zeros(2).npu(), torch.empty(0).npu()
    places = torch.tensor([99]).npu()

    def step():
        assert npu.is_current_stream_capturing()
        y = torch_npu.npu_swiglu(x)
        total.add_(y)
        torch.add(x, 1, out=resized)
        return y, x[places]

    graph, (y, picked) = captured(step)
    assert not npu.is_current_stream_capturing()
    assert y.isnan().all()
    assert total.tolist() == [0, 0]
    x.fill_(3)
    places.zero_()
    graph.replay()
    graph.replay()
    assert_close(y, torch_npu.npu_swiglu(x))
    assert_close(total, 2 * y)
    assert resized.tolist() == [4] * 4
    assert picked.item() == 3


class Replaying:
    """Stands for a module or a function, and makes each call as a graph that it replays."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return Replaying(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        graph, result = captured(lambda: self._target(*args, **kwargs))
        graph.replay()
        return result


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"attention_with_dropout"}))
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_a_fused_operator_can_be_captured(name):
    check(name, Replaying(torch_npu), "npu")


def test_a_graph_holds_its_pool_and_not_its_temporaries():
    x = ones(MIB)

    def chain():
        y = x
        for _ in range(20):
            y = y + 1
        return y

    npu.empty_cache()
    allocated, reserved = npu.memory_allocated(), npu.memory_reserved()
    graph, y = captured(chain)
    assert npu.memory_allocated() - allocated == pytest.approx(4 * MIB, abs=1024)
    graph.replay()
    assert y[0].item() == 21
    del y
    npu.empty_cache()
    assert npu.memory_reserved() - reserved == 20 * MIB
    del graph
    npu.empty_cache()
    assert npu.memory_reserved() == reserved


def test_graphs_that_share_a_pool_overwrite_what_was_freed_in_it():
    x = ones()
    first, kept = captured(lambda: torch_npu._C._weak_ref_tensor(x * 2))
    first.replay()
    second, y = captured(lambda: x * 5, pool=first.pool())
    assert kept.tolist() == [2] * 4
    assert y.data_ptr() == kept.data_ptr()
    second.replay()
    assert y.tolist() == [5] * 4
    first.replay()
    assert y.tolist() == [2] * 4


def test_a_side_stream_joins_a_capture_and_must_be_waited_for():
    x, side = ones(), npu.Stream()

    def fork(joins):
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            assert npu.is_current_stream_capturing()
            doubled = x * 2
        if joins:
            npu.current_stream().wait_stream(side)
        return doubled + 1

    with refused("107025(.|\n)*mul at .*test_graphs.py"):
        captured(lambda: fork(joins=False))
    graph, y = captured(lambda: fork(joins=True))
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [5] * 4


def test_a_block_that_a_side_stream_uses_is_not_reused_within_the_capture():
    x, side = ones(), npu.Stream()

    def fork():
        shared = x + 1
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            shared * 2
        shared.record_stream(side)
        address = shared.data_ptr()
        del shared
        npu.current_stream().wait_stream(side)
        assert (x + 2).data_ptr() != address

    captured(fork)


def recorded():
    return npu.current_stream().record_event()


@pytest.mark.parametrize(
    ("code", "call"),
    [
        (107027, lambda x: x.sum().item()),
        (107027, lambda x: x.nonzero()),
        (107027, lambda x: npu.synchronize()),
        (107027, lambda x: torch.accelerator.synchronize()),
        (107027, lambda x: npu.current_stream().synchronize()),
        (107027, lambda x: npu.current_stream().query()),
        (107028, lambda x: recorded().synchronize()),
        (107028, lambda x: recorded().query()),
        (107024, lambda x: npu.current_stream().wait_stream(npu.default_stream())),
        (107030, lambda x: x.cpu()),
        (107027, lambda x: x[torch.tensor([0, 1])]),
        (107030, lambda x: torch.ones(4).npu()),
        (107030, lambda x: torch.tensor(1.0, device="npu")),
        (107030, lambda x: x.copy_(torch.ones(4), non_blocking=True)),
        (107033, lambda x: npu.graph_task_group_end(npu.current_stream())),
    ],
)
def test_a_capture_refuses_a_call_and_goes_on(code, call):
    x = ones()

    def step():
        with refused(code):
            call(x)
        return x + 1

    graph, y = captured(step)
    graph.replay()
    assert y.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("mode", "from_own_thread", "from_another"),
    [("global", False, False), ("thread_local", False, True), ("relaxed", True, True)],
)
def test_the_mode_says_who_may_copy_beside_a_capture(mode, from_own_thread, from_another):
    uploads = []

    def upload():
        with contextlib.suppress(RuntimeError), npu.stream(npu.default_stream()):
            torch.ones(4).npu()
            uploads.append(threading.current_thread())

    other = threading.Thread(target=upload)
    with npu.graph(npu.NPUGraph(), capture_error_mode=mode):
        upload()
        other.start()
        other.join()
    assert (threading.current_thread() in uploads) == from_own_thread
    assert (other in uploads) == from_another


def test_a_graph_is_captured_once_and_on_a_side_stream():
    graph = npu.NPUGraph()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with npu.graph(graph):
        ones()
    with pytest.raises(RuntimeError, match="already owns a captured graph"), npu.graph(graph):
        pass
    graph.reset()
    with npu.graph(graph):
        y = ones()
    graph.replay()
    assert y.tolist() == [1] * 4


def test_a_capture_takes_numbers_and_a_repeat_of_known_size():
    x, counts = torch.arange(3.0).npu(), torch.tensor([2, 0, 1]).npu()

    def step():
        y = x.repeat_interleave(counts, output_size=3)
        y[0] = 7.0
        return torch.where(y > 0, y, -1.0)

    graph, y = captured(step)
    graph.replay()
    assert y.tolist() == [7, -1, 2]


def test_a_new_block_of_a_pool_is_not_written_before_its_stream_gets_there(always_queue):
    hold = npu.ExternalEvent()
    with npu.use_mem_pool(npu.MemPool()):
        temporary = ones() * 3
        hold.wait()
        doubled = temporary * 2
        address = temporary.data_ptr()
        del temporary
        later = [doubled + 1 for _ in range(2)]
    hold.record(npu.Stream())
    assert address in [tensor.data_ptr() for tensor in later]
    assert doubled.tolist() == [6] * 4


def test_pinned_memory_is_read_and_written_by_each_replay():
    source, result = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory()
    graph, _ = captured(lambda: result.copy_(source.npu(non_blocking=True) * 2, non_blocking=True))
    for value in (1, 2):
        source.fill_(value)
        graph.replay()
        npu.synchronize()
        assert result.tolist() == [2 * value] * 4


def test_each_replay_draws_what_the_eager_op_would():
    npu.manual_seed(7)
    expected = [torch.rand(4, device="npu") for _ in range(3)]
    npu.manual_seed(7)
    graph, drawn = captured(lambda: torch.rand(4, device="npu"))
    for values in expected[:2]:
        graph.replay()
        assert_close(drawn, values)
    assert_close(torch.rand(4, device="npu"), expected[2])
    with pytest.raises(RuntimeError, match="same as the original seed"):
        captured(lambda: npu.manual_seed(8))


def test_each_replay_drops_other_values():
    x = ones(256)
    graph, dropped = captured(lambda: nn.functional.dropout(x, 0.5))
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert set(dropped.tolist()) == {0, 2}
    assert not torch.equal(first, dropped)


class Updatable:
    """A graph that adds a number to a tensor, in a task group behind an external event."""

    def __init__(self):
        self.x, self.y = ones(), ones()
        self.event, self.stream = npu.ExternalEvent(), npu.Stream()
        self.graph, self.handle = captured(self._capture)

    def _capture(self):
        stream = npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        npu.graph_task_group_begin(stream)
        torch.add(self.x, 0, out=self.y)
        return npu.graph_task_group_end(stream)

    def update(self, *numbers):
        with npu.stream(self.stream):
            npu.graph_task_update_begin(self.stream, self.handle)
            try:
                for number in numbers:
                    torch.add(self.x, number, out=self.y)
            finally:
                npu.graph_task_update_end(self.stream)
            self.event.record()


def test_an_update_takes_effect_before_or_after_the_replay_is_issued():
    adding = Updatable()
    adding.update(5)
    assert adding.y.tolist() == [1] * 4
    adding.graph.replay()
    assert adding.y.tolist() == [6] * 4
    adding.graph.replay()
    assert not npu.current_stream().query()
    adding.update(8)
    assert adding.y.tolist() == [9] * 4


@pytest.mark.parametrize("numbers", [(), (1, 2)])
def test_an_update_has_as_many_tasks_as_its_group(numbers):
    with refused(507000):
        Updatable().update(*numbers)


def test_an_external_event_has_one_wait_for_each_record():
    def wait_twice():
        event = npu.ExternalEvent()
        event.wait()
        event.wait()

    with pytest.raises(RuntimeError, match="multiple wait operations"):
        captured(wait_twice)


def test_attention_is_updated_with_new_lengths():
    query = torch.randn(1, 2, 1, 128).half().npu()
    key, value = torch.randn(2, 1, 2, 16, 128).half().npu()

    def attend(length):
        options = {"num_heads": 2, "input_layout": "BNSD", "actual_seq_lengths_kv": [length]}
        return torch_npu.npu_fused_infer_attention_score(query, key, value, **options)[0]

    graph, output = captured(lambda: attend(3), auto_dispatch_capture=True)
    for length in (9, 16):
        graph.update([{"actual_seq_lengths_kv": [length]}])
        graph.replay()
        assert_close(output, attend(length))


def trained(model, step):
    for seed in range(3):
        step(torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)).npu())
    return model.state_dict()


def test_graphed_callables_train_as_the_eager_modules_do():
    eager = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.GELU(), nn.Linear(8, 2))).npu()
    graphed = copy.deepcopy(eager)
    samples = (ones(3, 4),), (ones(3, 8).requires_grad_(),)
    npu.make_graphed_callables(tuple(graphed), samples)

    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            optimizer.step()

        return step

    assert_close(trained(graphed, step_of(graphed)), trained(eager, step_of(eager)))


def test_a_whole_training_step_can_be_one_graph():
    eager = nn.Linear(4, 2).npu()
    graphed, static = copy.deepcopy(eager), ones(3, 4)

    def step(model, batch):
        model.zero_grad()
        model(batch).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    graph, _ = captured(lambda: step(graphed, static))

    def replay(batch):
        static.copy_(batch)
        graph.replay()

    assert_close(trained(graphed, replay), trained(eager, lambda batch: step(eager, batch)))


def test_a_pool_keeps_its_segments_for_as_long_as_it_lives():
    npu.empty_cache()
    reserved, pool = npu.memory_reserved(), npu.MemPool()
    with npu.use_mem_pool(pool):
        assert pool.use_count() == 2
        inside = ones(MIB) * 3
    outside = ones(MIB)
    assert inside[-1].item() == 3
    assert [segment["total_size"] for segment in pool.snapshot()] == [20 * MIB]
    del inside, outside
    npu.empty_cache()
    assert npu.memory_reserved() - reserved == 20 * MIB
    del pool
    assert npu.memory_reserved() == reserved


def test_a_pool_takes_its_segments_from_a_library():
    allocator = npu.NPUPluggableAllocator("libc.so.6", "malloc", "free")
    pool = npu.MemPool(allocator.allocator())
    with npu.use_mem_pool(pool):
        first, second = ones(), ones() * 2
    assert (first + second).tolist() == [3] * 4
    assert 0 < second.data_ptr() - first.data_ptr() < 2 * MIB
