"""Marks go exactly where damage can, which NaN in its place shows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from npu_async.checks.damage.flow import DamageFlow, Site
from npu_async.checks.damage.ranges import Ranges
from npu_async.events.checks import Hop

ROWS = torch.tensor([0, 2])
NUMBERS = st.sets(st.integers(0, 39))


class Following(TorchDispatchMode):
    """Passes every op to a flow of damage of its own."""

    def __init__(self):
        super().__init__()
        self.flow = DamageFlow()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        formals = func._schema.arguments
        arguments = {arg.name: (kwargs or {}).get(arg.name, arg.default_value) for arg in formals}
        arguments.update(zip(tuple(arguments), args, strict=False))
        after = self.flow.before_op(func, arguments, Site(0, is_on_host=False))
        results = func(*args, **(kwargs or {}))
        if after:
            after(results)
        return results

    def damaged(self, value=torch.nan):
        """Return a matrix whose element [1, 2] is damaged."""
        matrix = torch.arange(1.0, 13).view(3, 4)
        matrix[1, 2] = value
        self.flow.strike(matrix[1, 2:3], Hop(0, "ecc"), is_shared=False)
        return matrix

    def marks(self, tensor):
        """Return whether each element of a tensor is marked as damaged."""
        return self.flow.marks.read(tensor).mask(tensor.numel()).tolist()


def ranges_of(numbers):
    return Ranges.where(torch.tensor([n in numbers for n in range(40)]).numpy())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(NUMBERS, NUMBERS)
def test_ranges_are_sets(first, second):
    one, other = ranges_of(first), ranges_of(second)
    assert (one | other).edges.tolist() == ranges_of(first | second).edges.tolist()
    assert (one & other).edges.tolist() == ranges_of(first & second).edges.tolist()
    assert (one - other).edges.tolist() == ranges_of(first - second).edges.tolist()
    elements = {byte // 4 for byte in first}
    assert one.as_elements(0, 4).edges.tolist() == ranges_of(elements).edges.tolist()


def overwritten_column(matrix):
    matrix[:, 2] = 0
    return matrix


def into_a_flat_buffer(matrix):
    flat = torch.zeros(30)
    flat[5:17].copy_(matrix.t().reshape(-1))
    return flat.mul_(2)


def by_lists(matrix):
    targets = [torch.ones(3, 4), torch.ones(3, 4)]
    torch._foreach_add_(targets, [torch.ones(3, 4), matrix])
    return torch.stack(targets)


EXACT = {
    "elementwise": lambda m: (m * 2 + 1).tanh(),
    "a cast": lambda m: m.t().to(torch.bfloat16),
    "broadcast": lambda m: torch.ones(2, 3, 4) + m,
    "another row": lambda m: m[0] * 2,
    "cat": lambda m: torch.cat([torch.ones(3, 1), m], dim=1),
    "stack": lambda m: torch.stack([torch.ones(3, 4), m], dim=-1),
    "cat with an empty tensor": lambda m: torch.cat([torch.ones(0), m.t(), m.t()], dim=-1),
    "chunks": lambda m: torch._chunk_cat([torch.ones(5), m, m.view(4, 3)], 0, 2),
    "split": lambda m: torch.split_with_sizes_copy(m, [1, 0, 3], dim=1)[2],
    "rows that are not looked up": lambda m: functional.embedding(ROWS, m),
    "a row that is": lambda m: m[ROWS - 1],
    "masked away": lambda m: torch.where(m.isfinite(), m, 0),
    "filled with a tensor": lambda m: m.masked_fill_(torch.eye(3, 4).bool(), torch.tensor(0.0)),
    "filled with the damage": lambda m: torch.ones(3).masked_fill_(torch.arange(3) > 0, m[1, 2]),
    "padding": lambda m: functional.pad(m, (1, 1), value=5),
    "out": lambda m: torch.add(m[0], 1, out=m[1]).clone(),
    "an overwrite with gaps": overwritten_column,
    "a flat buffer": into_a_flat_buffer,
    "lists": by_lists,
    "a sum": lambda m: m.sum(),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_mark_goes_where_a_nan_goes_and_needs_no_nan(name):
    with Following() as mode:
        with_nan = EXACT[name](mode.damaged())
        finite = EXACT[name](mode.damaged(7.5)) if name != "masked away" else with_nan
        assert mode.marks(finite) == with_nan.isnan().reshape(-1).tolist()


def test_an_unknown_op_spreads_damage_over_its_whole_result():
    with Following() as mode:
        assert all(mode.marks(mode.damaged(7.5) @ torch.ones(4, 2)))


@pytest.mark.parametrize(("value", "is_marked"), [(7.5, False), (torch.nan, True)])
def test_multiplying_by_zero_clears_only_what_is_finite(value, is_marked):
    with Following() as mode:
        assert any(mode.marks(mode.damaged(value).mul_(0))) == is_marked


@pytest.mark.parametrize("is_skipped", [True, False])
def test_a_fused_step_that_is_skipped_marks_no_weight(is_skipped):
    with Following() as mode:
        weight = torch.nn.Parameter(torch.ones(3, 4))
        weight.grad = mode.damaged()
        optimizer = torch.optim.Adam([weight], fused=True)
        optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.tensor(float(is_skipped))
        optimizer.step()
        assert mode.marks(weight.detach()) == weight.isnan().reshape(-1).tolist()
        assert weight.isnan().any() != is_skipped


def test_a_batch_norm_in_training_marks_its_statistics_and_does_not_read_them():
    with Following() as mode:
        norm = torch.nn.BatchNorm1d(4)
        norm(mode.damaged(7.5))
        assert any(mode.marks(norm.running_mean))
        assert not any(mode.marks(norm(torch.rand(3, 4)).detach()))
        assert any(mode.marks(norm.eval()(torch.rand(3, 4)).detach()))


def test_nothing_is_left_once_the_damaged_tensors_are_gone():
    with Following() as mode:
        mode.damaged().sum()
        torch.ones(2).sum()
        assert not mode.flow.is_active
