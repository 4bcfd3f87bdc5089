"""What Triton's kernels compute on the device. pytest runs this file within a job."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.ascend import libdevice

from npu_async.errors import gap_behind


def on_npu(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to("npu", dtype)


def assert_close(found, expected, **limits):
    torch.testing.assert_close(found.cpu(), expected.cpu(), **limits)


@triton.jit
def scale_and_add(x, y, out, factor, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = places < count
    tl.store(out + places, tl.load(x + places, mask) * factor + tl.load(y + places, mask), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_grid_covers_a_tensor(dtype):
    x, y, out = on_npu(100, dtype=dtype), on_npu(101, dtype=dtype)[1:], on_npu(100, dtype=dtype)
    scale_and_add[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, out, 0.5, 100, BLOCK=24)
    assert_close(out, (x.float() * 0.5 + y.float()).to(dtype), rtol=0, atol=0)


@triton.jit
def in_bfloat16(x, out):
    values = tl.load(x + tl.arange(0, 8))
    larger = tl.where(values > 0, values * values, tl.abs(values) + tl.full([8], 3, tl.bfloat16))
    tl.store(out + tl.arange(0, 8), larger)


def test_bfloat16_is_computed_as_numbers():
    x, out = on_npu(8, dtype=torch.bfloat16), on_npu(8, dtype=torch.bfloat16)
    in_bfloat16[(1,)](x, out)
    assert_close(out, torch.where(x > 0, x * x, x.abs() + 3), rtol=0, atol=0)


@triton.jit
def halve_or_triple(number):
    if number % 2 == 0:
        return number // 2
    return 3 * number + 1


@triton.jit
def count_collatz_steps(starts, counts):
    number = tl.load(starts + tl.program_id(0))
    if number < 1:
        return
    count = 0
    while number != 1:
        number = halve_or_triple(number)
        count += 1
    previous, total = 0, 1
    for _ in range(count, 0, -1):
        previous, total = total, previous + total
    tl.store(counts + tl.program_id(0), previous if count < 10 else count)


def test_branches_loops_and_calls_follow_values():
    starts = torch.tensor([6, 0, 27, 1], dtype=torch.int32, device="npu")
    counts = torch.full_like(starts, -1)
    count_collatz_steps[(4,)](starts, counts)
    assert counts.tolist() == [21, -1, 111, 0]  # 6 takes 8 steps, and 21 is that Fibonacci number


@triton.jit
def summarize(x, sums, best, running, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    places = rows[:, None] * COLUMNS + columns[None, :]
    values = tl.load(x + places)
    tl.store(sums + columns, tl.sum(values, 0) + tl.max(values))
    tl.store(best + rows, tl.argmax(values, 1))
    tl.store(running + places, tl.cumsum(values, 1, reverse=True))


def test_reductions_and_scans():
    x, sums, running = on_npu(3, 7), on_npu(7), on_npu(3, 7)
    best = torch.empty(3, dtype=torch.int64, device="npu")
    summarize[(1,)](x, sums, best, running, 3, 7)
    assert_close(sums, x.sum(0) + x.max())
    assert_close(best, x.argmax(1))
    assert_close(running, x.flip(1).cumsum(1).flip(1))


@triton.jit
def multiply_shifted(x, y, out):
    left = tl.make_block_ptr(x, (5, 4), (4, 1), (-2, 0), (8, 4), (1, 0))
    right = tl.make_block_ptr(y, (4, 4), (4, 1), (0, 0), (4, 4), (1, 0))
    product = tl.dot(tl.load(left, boundary_check=(0,), padding_option="zero"), tl.load(right))
    tl.store(tl.make_block_ptr(out, (8, 4), (4, 1), (0, 0), (8, 4), (1, 0)), product)


def test_block_pointers_pad_at_both_ends():
    x, y = on_npu(7, 4, dtype=torch.bfloat16)[2:], on_npu(4, 4, dtype=torch.bfloat16)
    out = on_npu(8, 4)
    multiply_shifted[(1,)](x, y, out)
    assert_close(out, torch.nn.functional.pad(x.float() @ y.float(), (0, 0, 2, 1)))


@triton.jit
def with_ascends_additions(x, out):
    values = tl.load(x + tl.multiple_of(tl.arange(0, 6), 2))
    tl.compile_hint(values, "a hint")
    odd = tl.extract_slice(values, offsets=(1,), sizes=(3,), strides=(2,))
    changed = libdevice.tanh(tl.sort(odd)) * tl.get_element(values, (0,))
    tl.store(out + tl.arange(0, 6), tl.insert_slice(values, changed, (3,), (3,), (1,)))


def test_ascends_own_operations():
    x, out = on_npu(6), on_npu(6)
    with_ascends_additions[(1,)](x, out)
    assert_close(out, torch.cat([x[:3], x[1::2].sort().values.tanh() * x[0]]))


@triton.jit
def count_large_bytes(data, counts, draws):
    values = tl.load(data + tl.arange(0, 4))
    tl.atomic_add(counts + (values // 100).to(tl.int32), 1, mask=values > 99)
    tl.store(draws + tl.arange(0, 4), tl.randint(0, tl.zeros([4], tl.int32)).to(tl.int64))


def test_unsigned_integers_and_atomics():
    data = torch.tensor([5, 130, 255, 201], dtype=torch.uint8, device="npu")
    counts = torch.zeros(3, dtype=torch.int32, device="npu")
    draws = torch.zeros(4, dtype=torch.int64, device="npu")
    count_large_bytes[(2,)](data, counts, draws)
    assert counts.tolist() == [0, 2, 4]
    assert draws.tolist() == [0x6627E8D5] * 4  # Philox's published answer for a key of zeros


@triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 8, 16)], key=["count"])
@triton.jit
def fill_with_block_size(out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 4)
    tl.store(out + tl.arange(0, BLOCK), BLOCK, tl.arange(0, BLOCK) < count)


def test_an_autotuner_takes_the_first_candidate_that_compiles():
    out = on_npu(4)
    fill_with_block_size[(1,)](out, 4)
    assert out.tolist() == [8] * 4


@triton.jit
def move(source, source_offset, target, target_offset):
    tl.store(target + target_offset, tl.load(source + source_offset))


def test_a_pointer_reaches_its_whole_storage_and_no_further():
    x = torch.arange(4.0, device="npu")
    move[(1,)](x[:1], 3, x[1:2], -1)
    move[(1,)](x, 1 << 40, x, 1)
    move[(1,)](x, 2, x, 4)  # into the block's padding
    assert x.tolist() == [3, 0, 2, 3]
    with pytest.raises(RuntimeError, match="move writes outside its tensors"):
        move[(1,)](x, 0, x, 1 << 20)
    with pytest.raises(ValueError, match="the pointer source is to a CPU tensor"):
        move[(1,)](x.cpu(), 0, x, 0)


@triton.jit
def clear_by_address(addresses):
    tl.store(tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32)), 0.0)


def test_a_table_of_addresses():
    tensors = [torch.ones(2, device="npu") for _ in range(2)]
    clear_by_address[(2,)](torch.tensor([x.data_ptr() for x in tensors], device="npu"))
    assert [x.tolist() for x in tensors] == [[0, 1], [0, 1]]


def test_an_address_of_no_tensor_does_not_reach_the_hosts_memory():
    with pytest.raises(RuntimeError, match="writes outside its tensors"):
        clear_by_address[(1,)](torch.tensor([1 << 20], device="npu"))


def test_a_grid_has_at_most_65535_programs():
    with pytest.raises(RuntimeError, match="grid should be less than 65536"):
        move[(256, 256)](on_npu(1), 0, on_npu(1), 0)


def test_autograd_does_not_see_a_kernel_write():
    x = torch.ones(2, device="npu", requires_grad=True)
    squares = (x * x).sum()
    move[(1,)](torch.full((1,), 3.0, device="npu"), 0, x, 0)
    squares.backward()
    assert x.grad.tolist() == [6, 2]


def test_a_compiled_function_launches_it():
    def doubled(x):
        out = torch.empty_like(x)
        scale_and_add[(1,)](x, x, out, 1.0, 5, BLOCK=8)
        return out + 1

    x = on_npu(5)
    assert_close(torch.compile(doubled, fullgraph=True)(x), 2 * x + 1)


@triton.jit
def changes_type_in_a_loop(out, count):
    total = 0
    for _ in range(count):
        total += 0.5
    tl.store(out, total)


@triton.jit
def with_assembly(out):
    tl.store(out, tl.inline_asm_elementwise("", "=r,r", [tl.load(out)], tl.float32, True, 1))


def test_the_front_end_refuses_what_it_would_on_hardware():
    with pytest.raises(triton.CompilationError, match="Loop-carried variable total"):
        changes_type_in_a_loop[(1,)](on_npu(1), 3)


def test_a_missing_operation_is_the_emulators_gap():
    with pytest.raises(triton.CompilationError) as raised:
        with_assembly[(1,)](on_npu(1))
    assert gap_behind(raised.value) == "Triton's create_inline_asm"
