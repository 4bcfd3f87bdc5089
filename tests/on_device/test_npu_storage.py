"""Formats, storages and checkpoints under torch_npu's names."""

import copy
import io
import pickle
import threading

import pytest
import torch
from hypothesis import given
from storage_cases import (
    BASE_FORMATS,
    PADDED,
    aliases,
    cases,
    geometry,
    old_checkpoint,
    pickled_words,
    same,
    seeded,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import npu_async as npu
import torch_npu
from npu_async.dropin.native import rules
from torch_npu import Format, get_npu_format, npu_format_cast
from torch_npu.npu import _recovery
from torch_npu.utils import serialization

VALUES = torch.arange(6.0).view(2, 3)


@pytest.fixture(autouse=True)
def _internal_formats(monkeypatch):
    monkeypatch.setattr(rules, "_warned", set())
    monkeypatch.setattr(serialization, "_warned", set())
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def loaded(data, *args, **options):
    return torch.load(io.BytesIO(data), *args, **options)


def in_nz(values=VALUES):
    return npu_format_cast(values.npu(), Format.FRACTAL_NZ)


@pytest.mark.parametrize(("shape", "dtype", "format", "padded"), PADDED)
def test_padded_sizes(shape, dtype, format, padded):
    before = torch.npu.memory_stats().get("requested_bytes.all.current", 0)
    tensor = torch_npu.empty_with_format(
        shape, dtype=dtype, device="npu", acl_format=Format[format]
    )
    assert str(get_npu_format(tensor)) == format
    assert tensor.shape == shape
    assert torch_npu.get_storage_size(tensor) == padded
    assert (
        torch.npu.memory_stats()["requested_bytes.all.current"] - before == padded * dtype.itemsize
    )
    assert tensor.untyped_storage().cpu().nbytes() == tensor.nbytes


def test_new_tensors_and_casts(either_way):
    for dims, format in enumerate([2, 2, 2, 2, 0, 30, 2]):
        tensor = torch.ones([2] * dims).npu()
        for result in (
            tensor,
            tensor.exp(),
            tensor.view(-1),
            torch.exp(tensor, out=tensor.new_empty(0)),
        ):
            assert torch.ops.npu.get_npu_format(result) == format
    plain = VALUES.npu()
    assert npu_format_cast(plain, Format.NHWC) is plain
    assert get_npu_format(plain[0]) is Format.NHWC
    cast = npu_format_cast(plain, in_nz())
    assert npu_format_cast(cast, 29) is cast
    assert same(npu_format_cast(cast, 2), VALUES)
    assert torch_npu.npu_format_cast_(plain, 3) is plain
    assert get_npu_format(plain) == 3
    assert plain.tolist() == VALUES.tolist()
    assert get_npu_format(in_nz(torch.ones(3))) == get_npu_format(in_nz(VALUES.double())) == 2
    leaf = VALUES.npu().requires_grad_()
    (npu_format_cast(leaf, 29) * 3).sum().backward()
    assert same(leaf.grad, torch.full((2, 3), 3.0))
    for format, text in [(3, "unsupported cast from"), (16, "unknown format type:16")]:
        with pytest.raises(RuntimeError, match=text):
            npu_format_cast(cast, format)
    with pytest.raises(RuntimeError, match=r"dim \(\[2, 3\]\) cannot convert to FZ_3D"):
        npu_format_cast(leaf, 33)
    with pytest.raises(RuntimeError, match="Expected NPU tensor"):
        get_npu_format(VALUES)


def test_what_a_format_survives(either_way):
    cast = in_nz()
    kept = [cast.t(), cast.detach(), cast.clone(), cast.relu(), cast + 0, torch.empty_like(cast)]
    kept.append(copy.deepcopy(torch.nn.Parameter(cast)))
    assert [get_npu_format(result) for result in kept] == [29] * 7
    assert all(same(result, VALUES) for result in kept[1:5])
    lost = [cast.half(), cast.to("npu:1"), cast.t().contiguous(), VALUES.npu().copy_(cast)]
    assert [get_npu_format(result) for result in lost] == [2] * 4
    assert get_npu_format(cast.copy_(VALUES)) == 29
    assert "npu" not in repr(cast)
    assert "npu" in repr(VALUES.npu())
    deep = npu_format_cast(torch.ones(1, 1, 1, 1, 2).npu(), Format.NDC1HWC0)
    with pytest.warns(UserWarning, match="gives a copy"):
        deep[0].zero_()
    assert deep.sum() == 2

    torch.npu.config.allow_internal_format = False
    with pytest.warns(UserWarning, match="allow_internal_format=False"):
        lost = [in_nz(), torch.empty_like(cast), copy.deepcopy(cast), loaded(saved(cast))]
    assert [torch_npu.get_storage_size(result) for result in lost] == [6] * 4
    assert not hasattr(torch.npu.config, "allow_internal_format")


def test_a_tensor_that_grows_into_its_padding_loses_no_data(either_way):
    ones = torch.ones(10, 10).npu()
    for tensor in (in_nz().resize_(10, 10).fill_(1), torch.abs(ones, out=in_nz().resize_(0))):
        for twin in (copy.deepcopy(tensor), loaded(saved(tensor))):
            assert twin.sum() == 100
            assert get_npu_format(twin) == 2


def test_storages():
    storage = in_nz(VALUES.half())[1].untyped_storage()
    assert same(torch_npu._C._tensor_construct_from_storage(storage), VALUES.half())
    bare = torch_npu._C._tensor_construct_from_storage(torch.UntypedStorage(3, device="npu"))
    assert bare.shape == (3,)
    assert bare.dtype == torch.int8
    on_host = storage.cpu()
    assert on_host.cpu() is on_host
    assert storage.is_shared() is True
    assert on_host.is_shared() is False
    assert storage.share_memory_() is storage
    with pytest.raises(RuntimeError, match="resize a storage without base format"):
        storage.resize_(4)
    assert on_host.npu().resize_(4).tolist() == on_host.tolist()[:4]
    assert torch.ones(2, device="meta")._typed_storage()._deepcopy({})._size() == 2
    floats = VALUES.npu()
    first, second = copy.deepcopy([floats, floats.view(torch.int32)])
    assert aliases(first, second)
    assert same(second, VALUES.view(torch.int32))


@seeded
@given(cases())
def test_copies_and_checkpoints_keep_values_views_and_formats(case):
    whole = npu_format_cast(case.values.to("npu:1"), Format[case.format])
    view = case.view(case.values)
    shape, strides, offset = geometry(view)
    value = [whole, whole.new_empty(0).set_(whole.untyped_storage(), offset, shape, strides)]
    data = saved(value)
    copied, reloaded = copy.deepcopy(value), loaded(data)
    for results in (copied, reloaded, loaded(data, "cpu"), pickle.loads(pickle.dumps(value))):
        assert same(results[0], case.values)
        assert same(results[1], view)
        assert list(map(geometry, results)) == list(map(geometry, value))
    for results in (copied, reloaded):
        assert [str(get_npu_format(result)) for result in results] == [case.format] * 2
        assert torch_npu.get_storage_size(results[1]) == torch_npu.get_storage_size(whole)
        assert results[0].device == whole.device
        assert aliases(results[0], whole) is False
    assert aliases(*copied)
    assert aliases(*reloaded) == (case.format in BASE_FORMATS)
    assert pickled_words(data)[1] == [case.values.nbytes]


def test_the_layout_of_a_checkpoint_and_each_map_location(tmp_path):
    before = torch.npu.memory_allocated()
    data = saved({"weight": torch.nn.Parameter(in_nz()), "none": torch.empty(0, device="npu")})
    assert torch.npu.memory_allocated() == before
    words, sizes = pickled_words(data)
    assert [word for word in words if "_/" in word] == [
        *("base_sizes_/2/3/", "base_strides_/3/1/", "storage_sizes_/2/3/"),
        *("origin_format_/ND", "npu_format_/FRACTAL_NZ"),
    ]
    assert sizes == [24, 0]
    assert "npu:0" in words
    assert not any("torch_npu" in word for word in words)
    (tmp_path / "file").write_bytes(data)
    for location, device in [
        (None, "npu:0"),
        ("npu:2", "npu:2"),
        (torch.device("npu", 3), "npu:3"),
        ({"npu:0": "npu:4"}, "npu:4"),
        (lambda storage, _: storage.npu(5), "npu:5"),
        (lambda storage, _: storage, "cpu"),
        ("meta", "meta"),
        (torch.device("cpu"), "cpu"),
    ]:
        weight = torch.load(tmp_path / "file", location, weights_only=True, mmap=True)["weight"]
        assert str(weight.device) == device
        assert weight.requires_grad is True
        assert weight.is_leaf is True
        assert device == "meta" or same(weight, VALUES)
        assert not weight.is_npu or get_npu_format(weight) == 29
        assert (location == torch.device("cpu")) == serialization.RE_MAP_CPU
    with FakeTensorMode():
        assert str(loaded(data)["weight"].device) == "npu:0"
    with pytest.raises(RuntimeError, match="on NPU device 9 but"):
        loaded(data, "npu:9")


@pytest.mark.parametrize(("info", "format"), [(False, 2), (29, 29), ("Format", 29)])
def test_old_checkpoints(info, format, capsys):
    data = old_checkpoint(VALUES, info, requires_grad=True)
    if info == "Format":
        with pytest.raises(pickle.UnpicklingError, match=r"torch_npu.npu._format.Format"):
            loaded(data)
        by_name = old_checkpoint(VALUES, info, by_name=True)
        assert get_npu_format(loaded(by_name, weights_only=False)["weight"]) == 29
    with torch.serialization.safe_globals([Format]), torch.npu.device(1):
        for location, device in [
            (None, "npu:1"),
            ("npu:3", "npu:3"),
            (lambda storage, _: storage, "npu:1"),
            ("cpu", "cpu"),
        ]:
            weight = loaded(data, location)["weight"]
            assert str(weight.device) == device
            assert weight.is_leaf is True
            assert weight.requires_grad is True
            assert same(weight, VALUES)
            assert device == "cpu" or get_npu_format(weight) == format
        with FakeTensorMode():
            assert [loaded(data, to)["weight"].device.type for to in (None, "cpu")] == [
                "npu",
                "cpu",
            ]
    assert capsys.readouterr().out.count("the file storing weights is old,") == 1


def test_a_load_on_another_thread_does_not_change_where_tensors_go():
    def interfere(storage, _):
        thread = threading.Thread(target=loaded, args=(saved(VALUES), "cpu"))
        thread.start()
        thread.join()

    assert loaded(old_checkpoint(VALUES, 2), interfere)["weight"].is_npu


def test_files_that_are_not_zips(capsys, monkeypatch):
    with pytest.raises(RuntimeError, match="NPUStorageImpl"):
        saved(VALUES.npu(), _use_new_zipfile_serialization=False)
    data = saved({"a": [(VALUES,), 1]}, _use_new_zipfile_serialization=False)
    [(tensor,), one] = loaded(data, "npu:1", weights_only=False)["a"]
    assert str(tensor.device) == "npu:1"
    assert one == 1
    assert loaded(data, {"cpu": "npu:0"}, weights_only=False)["a"][0][0].is_npu
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith('Warning: torch.save with "_use_new_zipfile_serialization = False" is')
    assert second.startswith("Warning: since the loaded file is not a zipfile")
    monkeypatch.setenv("RANK", "1")
    serialization._warn_legacy_serialization("text", "oldfile")
    assert capsys.readouterr().out == ""


def test_damaged_checkpoints_are_refused():
    data = saved(in_nz())
    for length in range(0, len(data), 7):
        with pytest.raises((RuntimeError, EOFError, OSError, pickle.UnpicklingError)):
            loaded(data[:length])
    for old, new in [(b"/FRACTAL_NZ", b"/FRACTAL_XY"), (b"strides_/3/1/", b"strides_/-3/1")]:
        with pytest.raises(RuntimeError, match="description of an NPU storage is damaged"):
            loaded(data.replace(old, new))
    assert b"base_sizes_/2/3/" in data
    assert same(loaded(data.replace(b"base_sizes_/2/3/", b"base_sizes_/9/9/")), VALUES)


def test_an_unsafe_tensor_cannot_be_saved_copied_or_cast():
    tensor = VALUES.to("npu:6")
    _recovery.mark_all_npu_tensor_unsafe(6)
    _recovery.set_npu_tensor_unsafe_check_flag(True)
    try:
        for use in (saved, copy.deepcopy, pickle.dumps, in_nz):
            with pytest.raises(RuntimeError, match="There is unsafe data"):
                use(tensor)
    finally:
        _recovery.set_npu_tensor_unsafe_check_flag(False)


def test_save_async(tmp_path):
    model = torch.nn.Linear(2, 2).npu()
    torch_npu.utils.save_async(model.state_dict(), tmp_path / "file", model=model)
    model(torch.ones(2).npu())
    assert same(torch.load(tmp_path / "file")["bias"], model.bias)


def test_fused_operators(either_way):
    def results(ops, device):
        torch.manual_seed(0)
        x = torch.randn(1, 3, 2, 4).to(device).requires_grad_()
        mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)
        y = ops.npu_rotary_mul(ops.npu_rms_norm(x, x[0, 0, 0])[0], x.cos(), x.sin())
        with torch.autocast(device, torch.bfloat16):
            y = ops.npu_fusion_attention(y, y, x, 2, "BSND", atten_mask=mask, sparse_mode=3)[0]
        y = ops.npu_swiglu(y, dim=-1)
        return y.cpu(), torch.autograd.grad(y.sum(), x)[0].cpu()

    for ops in (torch_npu, torch.ops.npu):
        torch.testing.assert_close(results(ops, "npu"), results(npu.ops, "cpu"))
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch_npu.npu_swiglu(torch.ones(2))
    with FakeTensorMode():
        assert torch_npu.npu_swiglu(torch.ones(2, 4, device="npu")).shape == (2, 2)
