"""What torch's own ops accept on the device, which of them fall back, and which fail late."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_async as npu
from npu_async.dropin.native import rules


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype).npu()


def ints(*values, dtype=torch.int64):
    return torch.tensor(values).to(dtype).npu()


@pytest.fixture
def unwarned(monkeypatch):
    """Forget the warnings that this process has shown, since each is shown only once."""
    monkeypatch.setattr(rules, "_warned", set())


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def step_fused(optimizer, dtype):
    weight = ones(2, dtype=dtype).requires_grad_()
    weight.grad = ones(2, dtype=dtype)
    optimizer([weight], fused=True).step()


REFUSED = {
    "aclnnAdd.*EZ1001.*DT_UINT64": lambda: ones(4, dtype=torch.uint64) + 3,
    "UInt64is not surpported.*ERR01002": lambda: torch.randint(
        0, 50, (4,), dtype=torch.uint64, device="npu"
    ),
    "aclnnInplaceRandom.*DT_UINT32": lambda: ones(2, dtype=torch.uint32).random_(5),
    "aclnnInplaceNormal.*DT_COMPLEX64": lambda: torch.randn(2, dtype=torch.cfloat, device="npu"),
    "aclnnDropoutDoMask.*DT_DOUBLE": lambda: F.dropout(ones(2, dtype=torch.double)),
    "aclnnInplaceZero.*DT_UINT32": lambda: torch.zeros(2, dtype=torch.uint32, device="npu"),
    "aclnnInplaceOne.*DT_COMPLEX64": lambda: torch.ones(2, dtype=torch.cfloat, device="npu"),
    "aclnnInplaceOne.*DT_UINT16": lambda: torch.ones_like(ones(2, dtype=torch.uint16)),
    "Promotion for uint16": lambda: ones(2, dtype=torch.uint16) << ints(20, 20),
    "aclnnEqTensor.*DT_UINT16": lambda: ones(2, dtype=torch.uint16) == 1,
    "aclnnMul.*other not implemented for DT_UINT16": lambda: ones(2) * ones(2, dtype=torch.uint16),
    "aclnnSWhere.*DT_FLOAT8_E5M2": lambda: torch.where(
        ints(1) > 0, *ones(2, 1, dtype=torch.float8_e5m2)
    ),
    "aclnnMul.*DT_COMPLEX32": lambda: torch.complex(*ones(2, 2, dtype=torch.half)) * 2,
    "aclnnCat.*DT_FLOAT8_E4M3FN": lambda: torch.cat([ones(2, dtype=torch.float8_e4m3fn)] * 2),
    "aclnnInplaceCopy failed, error code is 561103": lambda: ones(2).to(torch.float8_e4m3fn),
    "561103.*no cast to or from float8": lambda: ones(2, dtype=torch.float8_e5m2).float(),
    "Float8_e4m3fnuz has not been supported.*ERR01007": lambda: ones(
        2, dtype=torch.float8_e4m3fnuz
    ).clone(),
    "aclnnArange.*out not implemented for DT_UINT8": lambda: torch.arange(
        3, dtype=torch.uint8, device="npu"
    ),
    "aclnnReduceSum.*larger than 8 dimensions": lambda: ones(*[1] * 9).sum(),
    "aclnnApplyAdamWV2.*DT_DOUBLE": lambda: step_fused(torch.optim.AdamW, torch.double),
    "aclnnFusedSgd.*DT_DOUBLE": lambda: step_fused(torch.optim.SGD, torch.double),
    "aclnnMaxDim.*DT_INT32": lambda: ones(2, dtype=torch.int32).max(0),
    "aclnnKlDiv.*DT_DOUBLE": lambda: F.kl_div(*ones(2, 2, dtype=torch.double), reduction="sum"),
    "aclnnLogSumExp.*DT_DOUBLE": lambda: ones(2, dtype=torch.double).logsumexp(0),
    "aclnnMatmul.*larger than 6 dimensions": lambda: ones(*[1] * 7) @ ones(1, 1),
    "only supported Float, but get Double": lambda: torch.linalg.svd(
        ones(2, 2, dtype=torch.double)
    ),
    "aclnnRemainder.*DT_UINT8": lambda: ints(7, dtype=torch.uint8) % 2,
    "aclnnRemainder.*DT_INT8": lambda: 7 % ints(2, dtype=torch.int8),
    "aclnnRemainder.*DT_INT16": lambda: ints(7, dtype=torch.int16) % ints(2)[0],
    # CANN holds the input itself to the list, and then the promoted dtype as well.
    "aclnnClamp.*DT_BOOL": lambda: ones(2, dtype=torch.bool).clamp(ones(2), ones(2)),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("pattern", REFUSED)
def test_it_is_refused(pattern):
    with pytest.raises(RuntimeError, match=f"(?s){pattern}"):
        REFUSED[pattern]()


# Each takes a function that makes a tensor of some values and a dtype, and gives a list.
ACCEPTED = {
    "uint8 % float": (lambda of: of([7], torch.uint8) % 2.5, [2.0]),
    "float % uint8": (lambda of: 7.5 % of([2], torch.uint8), [1.5]),
    "int8 % int32": (lambda of: of([7], torch.int8) % of([4], torch.int32), [3]),
    "bool bounds": (lambda of: of([-3], torch.int8).clamp(min=of([1], torch.bool)), [1]),
    "float bounds": (lambda of: of([1], torch.uint8).clamp(min=of([1.5], torch.float)), [1.5]),
    "max of all": (lambda of: of([1, 2], torch.int32).max(), 2),
    "uint32 >": (lambda of: of([2**32 - 1, 0], torch.uint32) > 5, [True, False]),
    "uint16 <<": (lambda of: of([0x8001], torch.uint16) << 1, [2]),
    "uint32 >>": (lambda of: of([2**31], torch.uint32) >> 31, [1]),
    "uint64 gather": (
        lambda of: of([0, 2**64 - 1], torch.uint64).gather(0, of([1], torch.int32)),
        [2**64 - 1],
    ),
    "uint32 stack": (lambda of: torch.stack([of([1], torch.uint32)] * 2), [[1], [1]]),
    "uint64 cast": (lambda of: of([3], torch.uint64).float(), [3.0]),
    "float8 bytes": (lambda of: of([1.0], torch.float8_e5m2).clone().view(torch.uint8), [60]),
    "no such class": (
        lambda of: F.one_hot(of([1, 2, -1], torch.int32), 2),
        [[0, 1], [0, 0], [0, 0]],
    ),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_it_is_accepted_by_both_front_doors(name):
    function, expected = ACCEPTED[name]

    def on_host(values, dtype):
        return torch.tensor(values, dtype=dtype)

    async def in_a_launch():
        async with npu.Cluster(ranks=1) as cluster:
            return await cluster.ranks[0].stream.launch(lambda: function(on_host))

    assert function(lambda values, dtype: on_host(values, dtype).npu()).tolist() == expected
    assert npu.run(in_a_launch).tolist() == expected


def test_a_comparison_of_uint64_is_named_as_our_gap():
    with pytest.raises(NotImplementedError, match=r"ge on a tensor of torch\.uint64"):
        torch.ge(ones(2, dtype=torch.uint64), 2)


def test_ones_are_judged_by_the_dtype_that_is_asked_for():
    assert torch.ones_like(ones(1, dtype=torch.cfloat), dtype=torch.int32).tolist() == [1]


def test_the_host_casts_float8_on_its_way_there():
    uploaded = torch.ones(1).to("npu", torch.float8_e4m3fn)
    assert uploaded.to("cpu", torch.float32).item() == 1


def test_one_hot_keeps_the_dtype_of_its_classes():
    assert F.one_hot(ints(1, dtype=torch.int32)).dtype is torch.int32


def test_a_convolution_takes_a_weight_of_another_float_dtype():
    image, weight = ones(1, 1, 2, 2, dtype=torch.half), ones(1, 1, 2, 2)
    result = F.conv2d(image.requires_grad_(), weight.requires_grad_())
    result.backward()
    assert (result.item(), result.dtype) == (4, torch.half)
    assert (image.grad.dtype, weight.grad.dtype) == (torch.half, torch.float32)


@pytest.mark.filterwarnings("ignore:CAUTION")
def test_an_op_that_falls_back_lacks_the_dtypes_that_the_cpu_lacks():
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        torch.linalg.det(ones(2, 2, dtype=torch.half))


def encode(needs_a_gradient):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).npu().eval()
    with torch.set_grad_enabled(needs_a_gradient):
        return layer(ones(2, 3, 16).requires_grad_(needs_a_gradient))


FALLING_BACK = {
    "_transformer_encoder_layer_fwd": lambda: encode(needs_a_gradient=False),
    "fmax.out": lambda: ones(2).fmax(ones(2)),
    "lgamma.out": lambda: ones(2).lgamma_(),
    "linalg_inv_ex.inverse": lambda: torch.linalg.inv(ones(1, 1)),
    "_linalg_slogdet.sign": lambda: torch.linalg.slogdet(ones(1, 1)),
    "scatter.value_reduce_out": lambda: ones(2).scatter(0, ints(0), 2.0, reduce="add"),
    "scatter_add.out": lambda: torch.scatter_add(ones(1), 0, ints(0), ones(1), out=ones(1)),
    "_assert_async": lambda: torch._assert_async(ones(1)),
    "_pdist_backward": lambda: torch.pdist(ones(2, 2).requires_grad_()).sum().backward(),
    "poisson": lambda: torch.poisson(ones(2)),
}


@pytest.mark.parametrize("name", FALLING_BACK)
def test_it_falls_back_with_a_warning_unless_that_is_forbidden(name, unwarned, monkeypatch):
    with pytest.warns(UserWarning, match=f"'aten::{name}' is not currently.*fall back to run on"):
        FALLING_BACK[name]()
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match=f"(?s)'aten::{name}'.*CPU_DISABLE=1.*ERR01007"):
        FALLING_BACK[name]()


def train_a_normed_layer():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2).npu())
    layer(ones(2, 2)).sum().backward()
    return layer.bias.grad


@pytest.mark.parametrize(
    "function",
    [
        lambda: encode(needs_a_gradient=True),
        lambda: torch.inverse(ones(1, 1)),
        lambda: torch.linalg.cholesky(ones(1, 1)),
        lambda: torch.slogdet(ones(1, 1))[0],
        lambda: ones(2, 2).nanmedian(0)[0],
        lambda: ones(2, 2).all((0, 1)),
        lambda: ones(1).scatter_add(0, ints(0), ones(1)),
        lambda: ones(1).ldexp(ints(2)),
        lambda: nn.LSTM(2, 2).npu()(ones(3, 1, 2))[0],
        train_a_normed_layer,
    ],
)
def test_it_has_a_kernel_on_hardware(function, no_fallback):
    assert function().is_npu


def test_an_op_with_no_kernel_on_the_cpu_either_warns_and_fails(unwarned):
    with pytest.warns(UserWarning, match="fall back"), pytest.raises(NotImplementedError) as caught:
        torch._fused_dropout(ones(2), 0.5)
    assert "'CPU' backend" in str(caught.value)


def test_steps_that_end_in_a_kernel_which_hardware_lacks_fail():
    with pytest.raises(RuntimeError, match="DispatchStub"):
        ones(2, dtype=torch.complex64).conj_physical_()


@pytest.mark.filterwarnings("ignore:CAUTION")
def test_a_random_op_that_falls_back_draws_from_the_cpus_generator():
    state = torch.npu.get_rng_state()
    torch.default_generator.manual_seed(5)
    drawn = ones(3).log_normal_()
    torch.default_generator.manual_seed(5)
    assert torch.equal(drawn.cpu(), torch.ones(3).log_normal_())
    assert torch.equal(torch.npu.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.poisson(ones(3), torch.Generator("npu"))


@pytest.mark.filterwarnings("ignore:CAUTION")
def test_what_runs_on_the_host_raises_for_a_bad_index_at_the_call():
    with pytest.raises(RuntimeError, match="target out of range"):
        F.multi_margin_loss(ones(1, 3), torch.tensor([3]))  # It may be on the host, too.
    with pytest.raises(RuntimeError, match="out of bounds"):
        ints(1).scatter_reduce(0, ints(5), ints(1), "sum")
    torch.npu.synchronize()


def ctc_loss(scores, labels, length):
    return F.ctc_loss(scores.expand(5, 1, 3).log_softmax(2), labels[None], [5], [length])


# Each takes one row of three scores, and two classes or indices, of which the second may be bad.
INDEXED = {
    "nll_loss": lambda scores, picks: F.nll_loss(scores, picks[1:]),
    "one sample": lambda scores, picks: F.nll_loss(scores[0], picks[1]),
    "bytes": lambda scores, picks: F.nll_loss(scores, picks[1:].byte()),
    "pixels": lambda scores, picks: F.cross_entropy(
        scores.view(1, 3, 1, 1), picks[1].view(1, 1, 1)
    ),
    "smoothed": lambda scores, picks: F.cross_entropy(scores, picks[1:], label_smoothing=0.1),
    "multilabel": lambda scores, picks: F.multilabel_margin_loss(
        scores, F.pad(picks, (0, 1), value=-1)[None]
    ),
    "ctc": lambda scores, picks: ctc_loss(scores, picks, length=2),
    "embedding_bag": lambda scores, picks: F.embedding_bag(picks[None], scores.T),
    "max_norm": lambda scores, picks: torch.embedding_renorm_(scores.T, picks, 1.0, 2.0),
    "take": lambda scores, picks: scores.take(picks),
    "put": lambda scores, picks: scores.put_(picks, picks.float()),
    "unpool": lambda scores, picks: F.max_unpool2d(
        scores[None, :, :1], picks[1].view(1, 1, 1), (1, 3)
    ),
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_class_or_index_fails_the_device(name):
    # A step on a failed device ends its launch thread for good, so each case gets a device.
    async def in_a_launch():
        async with npu.Cluster(ranks=1) as cluster:
            device = cluster.ranks[0].device
            arguments = device.tensor(torch.ones(1, 3)), device.tensor(torch.tensor([1, 3]))
            with pytest.raises(RuntimeError, match="507035"):
                await cluster.ranks[0].stream.launch(INDEXED[name], *arguments)

    assert INDEXED[name](ones(1, 3), ints(1, 2)).isfinite().all()
    npu.run(in_a_launch)


def test_the_padding_of_a_sequence_of_labels_may_be_anything():
    expected = ctc_loss(torch.ones(3), torch.tensor([1]), length=1)
    assert ctc_loss(ones(3), ints(1, -100), length=1).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_embedding_refuses_indices_on_another_device(device):
    with pytest.raises(RuntimeError, match=f"(?s)two devices, npu:0 and {device}!.*ERR01001"):
        F.embedding(torch.tensor(1, device=device), ones(2, 2))


def test_index_put_fetches_its_indices_but_not_its_values():
    on_host = torch.zeros(2)
    on_host.index_put_((ints(1),), torch.ones(1))
    assert on_host.tolist() == [0, 1]
    assert ones(2).index_put_((torch.tensor([1]),), ones(1) * 3).tolist() == [1, 3]
    with pytest.raises(RuntimeError, match=r"(?s)Expected NPU tensor.*ERR01002"):
        ones(2).index_put_((ints(0, 1),), torch.ones(2))
