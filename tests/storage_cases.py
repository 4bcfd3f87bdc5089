"""Storages and views for property tests of both front doors, and checkpoints of old releases."""

import enum
import io
import pickle
import pickletools
import sys
import types
import zipfile
from collections import OrderedDict
from typing import NamedTuple
from unittest import mock

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint16, torch.bool),
]
FORMATS_BY_DIMS = {
    0: ["ND", "NC1HWC0"],
    1: ["ND", "NC1HWC0", "FRACTAL_Z"],
    2: ["ND", "NHWC", "FRACTAL_NZ", "NC1HWC0"],
    3: ["ND", "FRACTAL_NZ", "FRACTAL_Z", "FRACTAL_NZ_C0_32"],
    4: ["NCHW", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"],
    5: ["NCDHW", "NDHWC", "NDC1HWC0", "FRACTAL_Z_3D", "FRACTAL_NZ"],
}
BASE_FORMATS = ("ND", "NCHW", "NHWC", "NCDHW")
# Shape, dtype, format, and the elements of the padded storage, worked out by hand.
PADDED = [
    ((2, 3, 7, 7), torch.float32, "NC1HWC0", 1568),
    ((64, 3, 7, 7), torch.float16, "FRACTAL_Z", 50176),
    ((3, 3), torch.float32, "FRACTAL_NZ", 256),
    ((3, 3), torch.int8, "FRACTAL_NZ", 512),
    ((2, 17, 33), torch.float16, "FRACTAL_NZ", 2 * 32 * 48),
    ((3, 5), torch.float16, "FRACTAL_NZ_C0_4", 16 * 8),
    ((20,), torch.float32, "NC1HWC0", 32),
    ((2, 3), torch.float32, "NC1HWC0", 16 * 3),
    ((2, 3, 4), torch.float32, "FRACTAL_Z", 16 * 16 * 12),
    ((2, 3, 4, 5, 6), torch.float32, "NDHWC", 720),
    ((2, 3, 4, 5, 6), torch.float32, "NDC1HWC0", 2 * 16 * 120),
    ((2, 3, 4, 5, 6), torch.float32, "FRACTAL_Z_3D", 16 * 16 * 120),
]


class Case(NamedTuple):
    """A tensor's values and format, and a view of it that is permuted and then sliced."""

    values: torch.Tensor
    format: str
    order: list[int]
    start: int
    step: int

    def view(self, tensor):
        permuted = tensor.permute(self.order)
        return permuted[self.start :: self.step] if self.order else permuted


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=5))
    dtype = draw(st.sampled_from(DTYPES))
    numbers = torch.arange(torch.Size(shape).numel()).reshape(shape) % 15
    return Case(
        (numbers % 2 if dtype is torch.bool else numbers).to(dtype),
        draw(st.sampled_from(FORMATS_BY_DIMS[len(shape)])),
        draw(st.permutations(range(len(shape)))),
        draw(st.integers(0, 2)),
        draw(st.integers(1, 2)),
    )


def same(first, second):
    """Return whether two tensors have the same shape, dtype and values, on whichever device."""
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and first.cpu().tolist() == second.cpu().tolist()


def geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def aliases(first, second):
    return first.untyped_storage() is second.untyped_storage()


def pickled_words(data):
    """Return the strings in a checkpoint's pickle, and its storages' sizes, without torch."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    [name] = [name for name in archive.namelist() if name.endswith("data.pkl")]
    words = [word for _, word, _ in pickletools.genops(archive.read(name)) if isinstance(word, str)]
    return words, [member.file_size for member in archive.infolist() if "/data/" in member.filename]


def old_checkpoint(tensor, info, requires_grad=False, by_name=False):
    """Return a checkpoint as v2.7.1 writes it. An `info` of "Format" stands for FRACTAL_NZ."""

    def _rebuild_npu_tensor():
        pass

    class Reduced:
        def __init__(self, *reduction):
            self.reduction = reduction

        def __reduce__(self):
            return self.reduction

    kind = enum.IntEnum("Format", {"FRACTAL_NZ": 29}, module="torch_npu.npu._format")
    _rebuild_npu_tensor.__module__ = "torch_npu.utils.storage"
    _rebuild_npu_tensor.__qualname__ = "_rebuild_npu_tensor"
    if info == "Format":
        info = Reduced(getattr, (kind, "FRACTAL_NZ")) if by_name else Reduced(kind, (29,))
    view = (tensor._typed_storage(), tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    value = Reduced(_rebuild_npu_tensor, (*view, requires_grad, OrderedDict(), info))
    modules = {
        "torch_npu": types.SimpleNamespace(),
        "torch_npu.utils.storage": types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor),
        "torch_npu.npu._format": types.SimpleNamespace(Format=kind),
    }
    file = io.BytesIO()
    with mock.patch.dict(sys.modules, modules):  # pickle looks up the names that it writes
        torch.save({"weight": value}, file, pickle)
    return file.getvalue()
