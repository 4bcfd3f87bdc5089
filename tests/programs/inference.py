"""Programs that run a model with no optimizer, and one that only seems to at first."""

import torch
from rank_kit import main

REQUESTS = 5


def model_and_head():
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    return body.npu().eval(), torch.nn.Linear(8, 2).npu().eval()


def answer(request, body, head):
    with torch.no_grad():
        return head(body(torch.full((4,), float(request)).npu())).tolist()


def serve(on_error="fail"):
    """Answer each request. After a fault, restart the device and retry the request or drop it."""
    body, head = model_and_head()
    for request in range(REQUESTS):
        try:
            print(request, answer(request, body, head))
        except RuntimeError:
            if on_error == "fail":
                raise
            torch.npu.stop_device(0)
            torch.npu.restart_device(0)
            if on_error == "retry":
                print(request, answer(request, body, head))


def serve_at_random():
    body, head = model_and_head()
    torch.seed()
    for _ in range(REQUESTS):
        answer(torch.rand(()).item(), body, head)


def serve_by_a_graph():
    body, head = model_and_head()
    given, graph = torch.zeros(4).npu(), torch.npu.NPUGraph()
    with torch.no_grad(), torch.npu.graph(graph):
        result = head(body(given))
    for request in range(REQUESTS):
        given.fill_(request)
        graph.replay()
        print(request, result.tolist())


def learn(body):
    optimizer = torch.optim.SGD(body.parameters(), lr=0.1)
    for step in range(3):
        body(torch.ones(4).npu()).sum().backward()
        optimizer.step()
        torch.npu.synchronize()
        print("stepped", step + 1)


def evaluate_and_then_learn():
    body, head = model_and_head()
    for request in range(REQUESTS):
        answer(request, body, head)
    learn(body)


if __name__ == "__main__":
    main(globals())
