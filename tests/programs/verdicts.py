"""Programs whose failure is easily blamed on the wrong rank, or on the clock."""

import os
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from rank_kit import RANK, SIZE, join, main, ones, raises, recover, summed


def helper_receives(how):
    """Each rank's helper waits for what the other's main thread sends after a pause."""
    join()
    summed()
    pairs = [dist.new_group([0, 1]) for _ in range(2)]
    for sender, group in enumerate(pairs):  # a pair's first message waits for both ends
        (dist.send if sender == RANK else dist.recv)(ones(), 1 - RANK, group)
    received, sent = ones(), ones() * 7
    torch.npu.synchronize()  # the helper's stream does not wait for this one

    def receive():
        torch.npu.set_device(RANK)
        with torch.npu.stream(torch.npu.Stream()):
            dist.recv(received, 1 - RANK, pairs[1 - RANK])
            assert received[0].item() == 7

    helper = threading.Thread(target=receive, name="receiver")
    helper.start()
    if how == "sleeps":
        time.sleep(8)
    elif how == "polls":
        for _ in range(20):
            time.sleep(0.1)
    elif how == "runs a child":
        subprocess.run(["sleep", "3"], check=True)
    elif how == "waits":
        threading.Event().wait(5)
    if how != "never sends":
        dist.send(sent, 1 - RANK, pairs[RANK])
    helper.join()


def goes_on_beside_a_helper():
    os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"] = "0"
    hosts, tensor = join(), ones()
    summed()

    def wait_in_vain():
        torch.npu.set_device(RANK)
        with raises("FORCE STOP"), torch.npu.stream(torch.npu.Stream()):
            summed()

    def stop():
        dist.barrier(hosts)
        torch.npu.stop_device(RANK)

    helpers = (wait_in_vain, stop) if RANK == 1 else ()
    threads = [threading.Thread(target=helper) for helper in helpers]
    for thread in threads:
        thread.start()
    time.sleep(0.2)
    with raises("FORCE STOP" if RANK else "ECC"):
        while True:
            tensor.add_(1)
            time.sleep(0.002)
    for thread in threads:
        thread.join()
    if not RANK:
        stop()


def sets_an_unseen_device(offset):
    torch.npu.set_device(RANK * (1 + int(offset)))
    dist.init_process_group("hccl")
    summed()


def fails_early(how):
    if RANK == 1:
        if how == "exits":
            sys.exit(3)
        raise KeyError("config")
    join()
    summed()


def _spawned(index, port):
    if index == 1:
        raise KeyError("config")
    torch.npu.set_device(index)
    dist.init_process_group("hccl", f"tcp://127.0.0.1:{port}", rank=index, world_size=2)


def spawned_rank_fails_early(port):
    torch.multiprocessing.start_processes(_spawned, (port,), 2, start_method="fork")


def forgets_set_device():
    dist.init_process_group("hccl")
    summed()


def exits_with_an_error():
    join()
    summed()
    if RANK == 1:
        sys.exit(3)
    time.sleep(60)


def is_killed_in_the_exit_hook(how):
    """Die as by a launcher's kill: after the log has the process's end, before its goodbye."""
    from npu_async.dropin.process.state import state

    def report_and_die():
        coordinator = session._coordinator
        coordinator.connection.send(coordinator.take_report(session._loop.now_ns))
        os.kill(os.getpid(), signal.SIGKILL)

    ones().tolist()
    session = state.session()
    session._reporter.say_goodbye = report_and_die
    assert how == "returns"


def is_killed_from_outside(pause):
    """The killed rank has been waiting for the other, which is slow but innocent."""
    join()
    summed()
    if RANK == 1:
        threading.Timer(float(pause), os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        time.sleep(2 * float(pause) if RANK == 0 else 0)
        summed()


def calls_on_another_group(which):
    join()
    summed()
    new = dist.new_group()
    if which == "used":
        summed(group=new)
    summed(group=None if RANK == SIZE - 1 else new)


def repairs(what, folder=""):
    """Train, meet a UCE on rank 1 in the third step, repair `what`, and train on.

    The ranks are replicas, unless `what` has "shards": then they start alike and go their own ways.
    """
    hosts = join()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    state, copies = [], []

    def batch(number):
        return torch.randn(4, 16, generator=torch.manual_seed(9 * number + RANK)).npu()

    def step(number):
        nonlocal state, copies
        optimizer.zero_grad()
        model(batch(number)).pow(3).sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.clone() if "shards" in what else parameter.grad)
        torch.npu.synchronize()
        momenta = [entry["momentum_buffer"] for entry in optimizer.state.values()]
        state = [*model.parameters(), *momenta]
        copies = [tensor.detach().cpu() for tensor in state]
        optimizer.step()
        torch.npu.synchronize()

    step(0)
    step(1)
    if RANK == 1:
        with raises("UCE ERROR"):
            step(2)
    else:
        step(2)
    dist.barrier(hosts)
    recover(hosts)
    if what == "shards" and RANK == 1:
        torch._foreach_copy_([tensor.data for tensor in state], [copy.npu() for copy in copies])
        optimizer.step()  # the one that its peer has taken
    sent = {"all": state, "weights": state[:4], "from the damaged": state}.get(what, ())
    source = 1 if what == "from the damaged" else 0
    for tensor in sent:
        dist.broadcast(tensor.data, source)
    if folder and RANK == 1:
        torch.save(
            {key: weight.cpu() for key, weight in model.state_dict().items()}, f"{folder}/saved"
        )
    step(3)
    step(4)
    if what == "all" and RANK == 0:  # as a program may that keeps its best weights
        model.load_state_dict({key: weight * 2 for key, weight in model.state_dict().items()})


def rolls_back():
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    saved = {key: weight.cpu() for key, weight in model.state_dict().items()}
    unused = torch.nn.LazyLinear(4).npu()
    torch.optim.SGD(unused.parameters())
    for _ in range(2):
        model.load_state_dict(saved)
        for _ in range(3):
            model(ones(16)).sum().backward()
            optimizer.step()
    odd = torch.ones(1, 3)[:, 0], torch.ones(2, device="meta"), torch.ones(2).cfloat().conj()
    torch.save(odd, os.devnull)
    del model, optimizer
    assert torch.npu.memory_allocated() == 0


def raises_oddly(how):
    class UnprintableError(Exception):
        def __str__(self):
            raise TypeError

    ones().sum().item()
    errors = {"surrogate": OSError("\udcff"), "huge": ValueError("x" * 20_000_000)}
    raise errors.get(how, UnprintableError())


def meets_a_device_error():
    (ones() * 2).sum().item()


if __name__ == "__main__":
    main(globals())
