"""What the host may do, and is told, while its device is behind or stopped."""

import datetime
import json
import os
import pickle
import signal
import threading
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, ones, raises, recover, say, summed

import torch_npu


def run_ahead():
    hosts = join()
    first, second = dist.new_group(), dist.new_group()
    assert summed() == summed(group=first) == summed(group=second) == SIZE

    tensor = ones()
    if RANK == 1:
        dist.barrier(hosts)
    dist.all_reduce(tensor)
    result = torch.nn.functional.dropout(tensor * 3, 0.0).cumsum(0) // ones(dtype=torch.int64)
    if RANK == 0:
        assert not torch.npu.current_stream().query()
        with raises("cannot be multiplied"):
            tensor.view(1, 4) @ tensor.view(1, 4)
        dist.barrier(hosts)
    assert result.tolist() == [6, 12, 18, 24]

    tensors = {group: ones() for group in (first, second)}
    torch.npu.synchronize()
    for group in (first, second) if RANK == 0 else (second, first):
        with torch.npu.stream(torch.npu.Stream()):
            dist.all_reduce(tensors[group], group=group)
            tensors[group] += 1
    torch.npu.synchronize()
    assert [total[0].item() for total in tensors.values()] == [3, 3]

    if RANK == 1:
        dist.barrier(hosts)
    work = dist.all_reduce(ones(), async_op=True)
    if RANK == 0:
        assert ones().sum().item() == 4  # the default stream does not wait for it
        assert not work.is_completed()
        dist.barrier(hosts)
    assert work.get_future().then(lambda done: done.value()[0] * 2).wait()[0].item() == 4

    many = [ones(256) * RANK for _ in range(120)]
    ops = [dist.P2POp(dist.irecv if RANK else dist.isend, message, 1 - RANK) for message in many]
    dist.batch_isend_irecv(ops)[0].wait()
    assert torch.stack(many).sum().item() == 0

    gathered, shared = [None] * SIZE, [{"from": RANK}]
    dist.all_gather_object(gathered, RANK)
    dist.broadcast_object_list(shared, 1)
    at_root = [None] * SIZE if RANK == 0 else None
    dist.gather_object("x" * RANK, at_root)
    assert gathered == [0, 1]
    assert shared == [{"from": 1}]
    assert at_root == (None if RANK else ["", "x"])


def stop_when(is_blocked):
    """Start a thread that stops the device shortly after the event is set, and return it."""

    def stop():
        is_blocked.wait()
        time.sleep(0.3)
        torch.npu.stop_device(RANK)

    thread = threading.Thread(target=stop)
    thread.start()
    return thread


def stop_releases():
    hosts = join()
    layers = (torch.nn.Linear(64, 64) for _ in range(3))
    model = torch.nn.Sequential(*layers).npu()
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)

    def read_a_gradient(gradient):
        summed()

    def backward():
        output = model(ones(64))
        hook = model.module[0].weight.register_hook(read_a_gradient)  # on autograd's thread
        try:
            output.sum().backward()
        finally:
            hook.remove()

    def synchronize():
        dist.all_reduce(ones())
        torch.npu.synchronize()

    def overflow_the_queue():
        dist.all_reduce(tensor := ones())
        for _ in range(10_000):
            tensor += 1

    def hoard_memory():
        from npu_async.dropin.process import launches

        launches._MAX_QUEUED_BYTES = 1 << 20
        dist.all_reduce(tensor := ones(1 << 16))
        for _ in range(20):
            tensor = tensor + 1

    for _ in range(3):
        backward()
    for blocked in (dist.barrier, summed, synchronize, backward, overflow_the_queue, hoard_memory):
        if RANK == 0:
            thread = stop_when(go := threading.Event())
            go.set()
            with raises("FORCE STOP"):
                blocked()
            thread.join()
        dist.barrier(hosts)
        recover(hosts)
        model.reducer._reset_state()
        backward()
        assert summed() == SIZE


def dropped_ops_leave_their_outputs_unwritten():
    hosts = join()
    assert summed() == SIZE
    if RANK == 0:
        dist.all_reduce(tensor := ones())
        counter, doubled = tensor.add_(1), tensor * 2
    dist.barrier(hosts)
    recover(hosts)
    if RANK == 0:
        assert counter.tolist() == [1] * 4
        assert doubled.isnan().all()


def faults_on_ops():
    """Meet `uce` at op 5 on a parameter, then `oom` at op 20 and `hang` at step 2."""
    layer = torch.nn.Linear(4, 4).npu()  # two copies
    tensor = torch.empty(4, device="npu")
    before = [parameter.detach().cpu() for parameter in layer.parameters()]  # two more
    tensor.zero_()  # the faulting op returns
    with raises("UCE ERROR"):
        tensor.cpu()
    torch.npu.stop_device(0)
    assert torch.npu.check_uce_in_memory(0) == 3
    [span] = torch.npu._get_uce_addr()
    torch.npu.restart_device(0)
    is_safe = torch_npu.npu._recovery.check_npu_tensor_is_safe
    [(hit, old)] = [
        pair for pair in zip(layer.parameters(), before, strict=True) if not is_safe(pair[0])
    ]
    assert span["ptr"] == hit.data_ptr()
    with raises("There is unsafe data"):
        hit + 1
    torch_npu.npu._recovery.update_npu_tensor_to_safe(hit)
    assert not torch.equal(hit.detach().cpu(), old)

    with raises("NPU out of memory", torch.OutOfMemoryError):
        for _ in range(20):
            tensor.zero_()

    class Wrapper(torch.optim.SGD):
        def step(self):
            torch.optim.SGD(layer.parameters(), lr=1).step()

    optimizer = Wrapper(layer.parameters(), lr=1)
    optimizer.step()
    torch.npu.synchronize()
    optimizer.step()
    time.sleep(0.2)
    assert not torch.npu.current_stream().query()
    torch.npu.stop_device(0)


def hung(busy="", seconds="0"):
    """Rank 1 is busy for a while, and only then blocks, in a call that rank 0 never makes."""
    join()
    assert summed() == SIZE
    if RANK == 1:
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            if busy == "sleeps":
                time.sleep(0.1)
            else:
                torch.ones(200, 200).matrix_power(4)
    assert summed() == SIZE
    other = dist.new_group()
    assert summed(group=other) == SIZE
    began = time.monotonic()
    with raises("error code is 507048.*EI0002"):
        summed(group=other if RANK else None)
    say(time.monotonic() - began)


def watchdog_timeout():
    join(timeout=datetime.timedelta(seconds=100))
    assert summed() == SIZE
    try:
        dist.recv(ones(), 1 - RANK)
        torch.npu.synchronize()
    finally:
        say("nothing can catch it")


def killed_in_mid_transfer():
    hosts = join()
    assert summed(1 << 20) == SIZE
    dist.barrier(hosts)
    if RANK == 1:
        from npu_async.dropin.process.planes import memory

        memory.reduced = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # both have met
    thread = stop_when(go := threading.Event())
    dist.all_reduce(ones(1 << 22))
    time.sleep(1)
    go.set()
    with raises("FORCE STOP"):
        torch.npu.synchronize()
    thread.join()
    say("stopped")


def reduces_for_ever():
    join()
    assert summed(1 << 20) == SIZE
    if RANK == 0:
        say("running")
    while True:
        assert summed(1 << 20) == SIZE


def backend_methods():
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"group_name": "mine", "hccl_buffer_size": 10, "unknown": 1}
    hosts = join(pg_options=options)
    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    assert isinstance(backend, torch_npu._C._distributed_c10d.ProcessGroupHCCL)
    assert backend.options.hccl_config == options.hccl_config
    assert backend._get_stream_id() == -1
    assert backend.get_hccl_comm_name(RANK, init_comm=False) == ""
    assert backend.get_hccl_comm_name(RANK) == "mine"
    assert backend.get_hccl_comm(RANK) == backend.get_hccl_comm(RANK) != 0
    assert backend.get_coll_stream_id(torch.device("npu")) == backend._get_stream_id() > 0
    received = ones()
    backend.batch_isend_irecv(["isend", "irecv"], [ones() * RANK, received], [1 - RANK] * 2).wait()
    assert received[0].item() == 1 - RANK
    with dist._coalescing_manager(device=torch.device("npu")):
        pair = [ones(), ones(2)]
        for tensor in pair:
            dist.all_reduce(tensor)
    assert [tensor[0].item() for tensor in pair] == [2, 2]
    with raises("does not support recv.*ERR02007"):
        dist.recv(ones())
    with raises("does not support gather.*ERR02007"):
        dist.group.WORLD.gather([[ones(), ones()]] if RANK == 0 else [], [ones()])
    with raises("No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with raises("not emulated"):
        backend._set_switch_nic_comm(0, 1, [0], [True])

    # What stop_device and restart_device do, from the private calls.
    assert torch_npu._C._npu_stopDevice(RANK) == 0
    assert not torch_npu.utils._error_code._except_handler.force_stop_flag
    backend.set_watchdog_status(2)
    dist.barrier(hosts)
    backend.resume_hccl_comm(RANK)
    torch_npu._C._recovery_all_npu_stream(RANK)
    torch_npu._C._npu_restart_device(RANK)
    backend.clear_workmeta_list()
    backend.set_watchdog_status(1)
    assert summed() == SIZE
    backend._delete_tcpstore_key()
    backend.abort_hccl_comm("test")
    dist.barrier(hosts)
    backend._set_default_timeout(datetime.timedelta(seconds=100))
    backend._add_ephemeral_timeout(datetime.timedelta(seconds=20))
    assert summed() == summed() == SIZE

    trace = pickle.loads(torch_npu._C._distributed_c10d._dump_hccl_trace())["entries"]
    assert [entry["timeout_ms"] for entry in trace[-2:]] == [120_000, 100_000]
    assert "summed" in [frame["name"] for frame in trace[-1]["frames"]]
    active = torch_npu._C._distributed_c10d._dump_hccl_trace_json(onlyActive=True)
    assert "entries" not in json.loads(active)

    options.hccl_config = {"hccl_buffer_name": "shared"}
    groups = [dist.new_group(pg_options=options) for _ in range(2)]
    device = torch.device("npu")
    assert len({group._get_backend(device).get_coll_stream_id(device) for group in groups}) == 1
    options.hccl_config = {"hccl_buffer_size": "large"}
    with raises("Value type of hccl_buffer_size should be int"):
        summed(group=dist.new_group(pg_options=options))
    if RANK == 1:
        with raises("two worlds at once is not emulated"):
            type(backend)(dist.HashStore(), 0, 1)
    dist.destroy_process_group()
    dist.init_process_group("hccl")
    assert summed() == SIZE


def hung_by_a_fault():
    join()
    summed()
    summed()


def blocking_wait():
    join(timeout=datetime.timedelta(seconds=100))
    assert summed() == SIZE
    with raises("Watchdog caught collective operation timeout.*OpType=RECV"):
        dist.recv(ones(), 1 - RANK)


def launch_blocking():
    with raises("UCE ERROR"):
        ones()


def interrupted():
    def interrupt(*_):
        raise TimeoutError("by the alarm")

    hosts = join()
    assert summed() == SIZE
    if RANK == 0:
        signal.signal(signal.SIGALRM, interrupt)
        dist.all_reduce(tensor := ones())
        with raises("by the alarm", TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            torch.npu.synchronize()
    dist.barrier(hosts)
    assert (summed() if RANK else tensor[0].item()) == SIZE


def same_device():
    dist.init_process_group("hccl")
    with raises("error code is 1 .*same physical device ID 0"):
        summed()


def uncaught_after_a_stop():
    torch.npu.stop_device(0)
    raise KeyError("hidden")


if __name__ == "__main__":
    main(globals())
