"""Every row of the op table gives the same answers in a script and in the async API."""

import functools
from typing import NamedTuple

import pytest
import torch
from operator_cases import CASES
from table_calls import arguments_for, call, forms_for, ops_for
from torch.utils._pytree import tree_leaves, tree_map_only

import npu_async as npu
import torch_npu
from npu_async.ops.table import ROWS

pytestmark = pytest.mark.filterwarnings("ignore")
DEVICE_ERROR = "507035"
# Their values are not defined, or differ between two calls on the CPU.
WITH_ANY_VALUES = ("empty", "lstsq")


class Answer(NamedTuple):
    error: str | None = None
    results: tuple = ()  # on the host, with the strides that they had


def answer_for(error):
    """Keep the text of an error of the device, less the line with the time and the process."""
    if DEVICE_ERROR in str(error):
        return Answer(DEVICE_ERROR)
    if "ERR0" not in str(error):
        return Answer("an error of torch's own")
    return Answer("\n".join(line for line in str(error).splitlines() if "[ERROR]" not in line))


def moved(tensor, device):
    """Return a copy with the same strides."""
    storage = tensor.untyped_storage().to(device=device)
    copy = torch.empty(0, dtype=tensor.dtype, device=device)
    return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def in_a_script(function, arguments):
    on_device = tree_map_only(torch.Tensor, lambda tensor: moved(tensor, "npu"), arguments)
    try:
        results = function(on_device, "npu")
        torch.npu.synchronize()
    except Exception as error:
        if DEVICE_ERROR in str(error):
            torch.npu.stop_device(0)
            torch.npu.restart_device(0)
        return answer_for(error)
    on_host = tree_map_only(torch.Tensor, lambda tensor: moved(tensor, "cpu"), results)
    return Answer(results=tuple(tree_leaves(on_host)))


async def in_a_launch(rank, function, arguments):
    try:
        results = await rank.stream.launch(lambda: function(arguments, "cpu"))
    except Exception as error:
        if DEVICE_ERROR in str(error):
            await rank.stop_device()
            await rank.restart_device()
        return answer_for(error)
    return Answer(results=tuple(tree_leaves(results)))


def layout_of(result):
    is_a_tensor = isinstance(result, torch.Tensor)
    return (result.dtype, result.shape, result.is_contiguous()) if is_a_tensor else result


def assert_same(script, launch, has_fixed_values, what):
    assert script.error == launch.error, what
    assert list(map(layout_of, script.results)) == list(map(layout_of, launch.results)), what
    for one, other in zip(script.results, launch.results, strict=True):
        if has_fixed_values and isinstance(one, torch.Tensor):
            torch.testing.assert_close(one, other, equal_nan=True, msg=what)


async def compare_row(row):
    """Assert that both front doors agree on each call, and return the answers."""
    answers = []
    async with npu.Cluster(ranks=1) as cluster:
        for op in ops_for(row):
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            has_fixed_values = not is_random and not any(w in op.name() for w in WITH_ANY_VALUES)
            for form in forms_for(row, op):
                function = functools.partial(call, op, form)
                script = in_a_script(function, arguments_for(op, form))
                launch = await in_a_launch(cluster.ranks[0], function, arguments_for(op, form))
                assert_same(script, launch, has_fixed_values, f"{op} with {form}")
                answers.append(script)
    return answers


@pytest.mark.parametrize("row", [row for row in ROWS if ops_for(row)], ids=lambda row: row.name)
def test_one_of_torchs_ops(row):
    errors = "\n".join(answer.error or "" for answer in npu.run(compare_row, row))
    facts = {
        "rule on the dtypes": row.accepts is not None,
        "rule on the dimensions": row.accepts and (row.accepts.dimensions or row.limits_reordering),
        str(row.channels_last_error): row.channels_last_error is not None,
        DEVICE_ERROR: row.indices is not None,
    }
    unseen = [text for text, is_expected in facts.items() if is_expected and text not in errors]
    assert unseen == [], "the calls did not reach these refusals of the row"


@pytest.mark.parametrize("name", CASES)
def test_a_fused_operator(name):
    case = CASES[name]

    def results_and_gradients(inputs, device):
        leaves = [tensor for tensor in inputs if case.differentiable and tensor.is_floating_point()]
        for leaf in leaves:
            leaf.requires_grad_()
        found, _ = case.function(torch_npu if device == "npu" else npu.ops, *inputs)
        results = tree_leaves(found)
        losses = [result.sum() for result in results if result.requires_grad]
        gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if leaves else ()
        return [result.detach() for result in results], gradients

    async def launch_it():
        async with npu.Cluster(ranks=1) as cluster:
            return await in_a_launch(cluster.ranks[0], results_and_gradients, case.inputs())

    script = in_a_script(results_and_gradients, case.inputs())
    assert script.error is None
    assert_same(script, npu.run(launch_it), "dropout" not in name, name)
