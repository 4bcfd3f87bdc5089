"""torch's own functions behave as torch_npu's patches make them, and are no kinder."""

import socket
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import needs
from torch import nn
from torch.distributed.nn.functional import _all_gather_base
from torch.nn.attention.flex_attention import flex_attention

import torch_npu
from npu_async.dropin.native import rules
from npu_async.dropin.process.state import state
from npu_async.settings.limits import SECOND
from torch_npu import Format

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture
def join():
    """Give a function that starts a world of one rank, and end that world afterwards."""

    def start(backend="hccl"):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False
    torch.npu.set_mm_bmm_format_nd(True)
    torch.npu.set_compile_mode(False)


@pytest.mark.parametrize("device", ["npu:1", torch.device("npu", 1)])
def test_a_module_takes_only_a_devices_number(device):
    assert nn.Linear(1, 1).npu(1).weight.device == torch.ones(1).npu(device).device
    with pytest.raises(TypeError, match="must be int"):
        nn.Linear(1, 1).npu(device)


def test_a_module_gives_a_memory_format_only_to_four_dimensions():
    layer = nn.Conv3d(2, 2, 2).to("npu", torch.float16, memory_format=torch.channels_last_3d)
    assert layer.weight.is_contiguous()
    assert (layer.weight.device.type, layer.weight.dtype) == ("npu", torch.float16)
    with pytest.raises(RuntimeError, match="Only contiguous_format or preserve_format"):
        nn.Conv2d(2, 2, 2).to("npu", memory_format=torch.channels_last)


def test_the_options_choose_the_formats_of_a_modules_weights(internal_formats):
    def formats(move):
        layers = nn.Sequential(nn.Linear(4, 4), nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).half()
        return [torch_npu.get_npu_format(layer.weight) for layer in move(layers)]

    assert formats(nn.Module.npu) == [Format.ND, Format.NCHW, Format.ND]
    torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable"})
    assert formats(lambda layers: layers.to("npu")) == [Format.FRACTAL_NZ, Format.NCHW, Format.ND]
    torch.npu.set_compile_mode(jit_compile=True)
    assert formats(nn.Module.npu) == [Format.FRACTAL_NZ, Format.FRACTAL_Z, Format.NC1HWC0]


def test_torch_has_the_operators_only_to_refuse_them():
    with pytest.raises(RuntimeError, match=r"Use torch_npu\.npu_rms_norm instead"):
        torch.npu_rms_norm()
    assert not hasattr(torch, "npu_made_up")


def test_additions_that_are_not_emulated_say_so():
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    for use in (nn.DropoutWithByteMask, nn.functional.dropout_with_byte_mask, ShardedTensor.npu):
        with pytest.raises(NotImplementedError, match="is not emulated"):
            use()


def test_dlpack_shares_an_npu_tensor():
    tensor = torch.zeros(2, device="npu")
    torch.from_dlpack(tensor).add_(1)
    assert tensor.tolist() == [1, 1]
    with pytest.raises(TypeError, match="unexpected keyword argument 'copy'"):
        torch.from_dlpack(torch.ones(1), copy=True)


def test_an_optimizer_steps_whole_lists_except_on_a_310p(monkeypatch):
    from torch.optim.optimizer import _default_to_fused_or_foreach

    params = [torch.ones(1, device="npu")]
    assert _default_to_fused_or_foreach(params, False) == (False, True)
    monkeypatch.setattr(torch.npu, "get_device_name", lambda _: "Ascend310P3")
    assert _default_to_fused_or_foreach(params, False) == (False, False)


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_runs_under_autocast_and_refuses_a_mix_of_devices():
    query = torch.randn(1, 1, 16, 16, device="npu")
    with torch.autocast("npu"):
        assert flex_attention(query, query, query).dtype is torch.float16
    with pytest.raises(ValueError, match="to have the same device"):
        flex_attention(query, query.npu(1), query.npu(1))


def test_the_compiler_knows_the_device_and_its_options():
    from torch._dynamo.device_interface import get_interface_for_device

    assert get_interface_for_device("npu").current_stream() == torch.npu.current_stream()

    @torch.compile(fullgraph=True, options={"npu_backend": "dvm"})
    def with_constants(tensor):
        cores = torch.npu.get_device_properties(0).cube_core_num
        return tensor + cores + torch.npu.current_device() + torch.npu.is_initialized()

    torch.compiler.npugraph_mark_step_begin()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert with_constants(torch.zeros(1, device="npu")).item() == 21
    rules._warned.clear()


@needs("torch._dynamo.variables.streams")
@pytest.mark.filterwarnings("ignore")
def test_a_stream_ends_a_compiled_graph():
    side = torch.npu.Stream()

    def on_the_side(tensor):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            doubled = tensor * 2
        torch.npu.synchronize()
        return doubled

    tensor = torch.ones(1, device="npu")
    with pytest.raises(RuntimeError, match="stream within a compiled graph is not emulated"):
        torch.compile(on_the_side, fullgraph=True, backend="npu")(tensor)
    assert torch.compile(on_the_side, backend="npu")(tensor).item() == 2


def test_gather_names_its_root_only_by_its_rank_in_the_world(join):
    join()
    tensor, gathered, objects = torch.ones(1, device="npu"), [torch.zeros(1, device="npu")], [None]
    with pytest.raises(TypeError, match="unexpected keyword argument 'group_dst'"):
        dist.gather(tensor, gathered, group_dst=0)
    with pytest.warns(UserWarning, match="HCCL has no gather"):
        dist.gather(tensor, gathered)
    with pytest.warns(UserWarning, match="HCCL has no gather"):
        dist.gather_object("text", objects, group_dst=0)
    assert gathered[0].item() == 1
    assert objects == ["text"]


def test_the_backward_of_an_all_gather_needs_a_contiguous_gradient(join):
    join()
    share = torch.ones(2, device="npu", requires_grad=True)
    _all_gather_base(torch.empty(2, device="npu"), share).square().sum().backward()
    assert share.grad.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="Tensors must be contiguous"):
        _all_gather_base(torch.empty(2, device="npu"), share).sum().backward()


def test_an_uneven_collective_skips_tensors_on_the_host(join):
    join()
    output = torch.zeros(1)
    with pytest.warns(UserWarning, match="limited to those of type npu"):
        torch_npu.distributed.all_gather_into_tensor_uneven(output, torch.ones(1))
    assert output.item() == 0


def test_a_group_with_no_named_backend_is_not_taken_for_gloos(join):
    join(None)
    assert dist.group.WORLD._get_backend_name() != "gloo"


def test_an_extension_of_all_timeouts_reaches_hccl(join):
    join()
    group = state.session().groups.find(dist.group.WORLD._get_backend(torch.device("npu"))._handle)
    dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=7))
    assert group._extension == 7 * SECOND


def test_lccl_is_a_backend_that_is_not_emulated(join):
    assert dist.Backend.default_device_backend_map["npu"] == "hccl"
    with pytest.raises(NotImplementedError, match="the lccl backend is not emulated"):
        join("lccl")


def test_the_parallel_store_takes_an_address():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    store, _, _ = next(dist.rendezvous(f"parallel://127.0.0.1:{port}", 0, 1))
    assert store.add("count", 2) == 2
