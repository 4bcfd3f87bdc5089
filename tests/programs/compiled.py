"""Trains with torch.compile, and prints the graphs that it captures and the warnings it gives."""

import io
import warnings

import torch
from torch import nn

torch._dynamo.config.fail_on_recompile_limit_hit = True


def print_graph(graph, examples):
    print("graph:", *(node.name for node in graph.graph.nodes))
    return graph.forward


class Reading(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        assert len(y.detach().cpu().tolist()) == 4
        return y * 2


def new_kind_of_module(number):
    scope = {}
    exec(f"def forward(self, x): return x + {number}", scope)
    return type(f"Adding{number}", (nn.Module,), {"forward": scope["forward"]})()


x = torch.ones(4, device="npu")
model = nn.Sequential(Reading(4, 4), nn.ReLU()).npu()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
compiled = torch.compile(model, backend=print_graph)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    for _ in range(2):
        compiled(x).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), io.BytesIO())
    # More than the limit of recompiles, which a wrapper that they all share must not count towards.
    for number in range(10):
        torch.compile(new_kind_of_module(number), backend=print_graph, fullgraph=True)(x)
for warning in caught:
    if warning.category is UserWarning:
        print("warning:", warning.message)
