"""A consumer reads what a memory fault has done to its producer's tensor."""

import torch
import torch.multiprocessing as mp


def consume(queue: mp.Queue, damaged: mp.Event) -> None:
    weights = queue.get()
    damaged.wait()
    print("the consumer's weights are intact:", bool((weights == 1).all()))


if __name__ == "__main__":
    context = mp.get_context("spawn")
    queue, damaged = context.SimpleQueue(), context.Event()
    consumer = context.Process(target=consume, args=(queue, damaged))
    consumer.start()
    weights = torch.ones(64, device="npu")  # op 1
    queue.put(weights)
    try:
        weights.sum().item()  # op 2
    except RuntimeError as error:
        print("the producer saw a UCE:", "UCE ERROR" in str(error), flush=True)
    damaged.set()
    consumer.join()
