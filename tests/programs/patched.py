"""Trains a little, and writes down what the job has changed in torch and the standard library."""

import io
import json
import sys
from pathlib import Path

import snapshots
import torch
import torch.distributed as dist
from rank_kit import join

from npu_async.patches.row import How, When
from npu_async.patches.table import TABLE

path, *extras = sys.argv[1:]
when = [When.NODE_START, When.TORCH_NPU_IMPORT, When.FORKED_RANK, *(When[name] for name in extras)]
if When.TRANSFER in when:
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

join()
model = torch.nn.Linear(4, 4).npu()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.ones(4, device="npu")).sum().backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()
torch.save(model.state_dict(), io.BytesIO())

changes = snapshots.changes()
unlisted = snapshots.unlisted(changes, when)
unapplied = [
    target
    for time in when
    for row in TABLE[time]
    if row.how in (How.REPLACE, How.ADD) and not row.only_in
    for target in row.targets.split()
    if not target.endswith("*") and snapshots.key_of(target) not in {None, *changes}
]
patched = {
    attribute.label: sum(map(snapshots.is_ours, (attribute.value, *attribute.items)))
    for attribute in changes.values()
}
Path(path).write_text(
    json.dumps({"patched": patched, "unlisted": unlisted, "unapplied": unapplied})
)
