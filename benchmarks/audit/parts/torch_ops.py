"""Compares the op table with what upstream registers for torch's own ops, and with CANN's checks.

Besides Ascend/pytorch and Ascend/op-plugin it needs cann/ops-math and cann/ops-nn. It also reads
cann/ops-cv, for the ops that resize images, if the folder has it.
"""

import re

import torch

from audit.aten_kernels import registered_kernels
from audit.cann_checks import Cann
from audit.checkouts import Comparison, MissingCheckout
from npu_async.ops.calls import op_named
from npu_async.ops.fallbacks import (
    computing_overload,
    falls_back,
    is_made_of_other_ops,
    is_only_torchs_choice,
)
from npu_async.ops.refusals import CANN_DTYPES
from npu_async.ops.row import BOOL, DOUBLE, INTS, UNSIGNED
from npu_async.ops.table import row_of

# CANN's source has another name for bfloat16 than its errors do.
_OF_CANN = {name: dtype for dtype, name in CANN_DTYPES.items()} | {"DT_BF16": torch.bfloat16}
_PRECISIONS = {
    "lower_precision_fp": "LOW",
    "fp32": "FLOAT32",
    "fp32_set_opt_dtype": "FLOAT32_UNLESS_GIVEN",
    "promote": "WIDEST",
}
# What a row accepts beyond the list that is found in CANN.
_BEYOND_THE_LIST = {
    # op-plugin returns integers as they are, and computes these in float64 on the host.
    "ceil": INTS | UNSIGNED,
    "round": INTS | UNSIGNED,
    "trunc": INTS | UNSIGNED,
    "adaptive_max_pool3d": DOUBLE,
    "adaptive_max_pool3d_backward": DOUBLE,
    # CANN casts the input before it looks at the dtype.
    "cumsum": BOOL | UNSIGNED,
    "ge": BOOL,
    # CANN's manual has these, and its source does not.
    "roll": {torch.complex64},
    "var_mean": {torch.bfloat16},
}
# The ops whose rows are not held against CANN's checks, by the reason.
_NOT_COMPARED = {
    "the rows of its steps have its rules": """
        cdist pdist log_sigmoid multilabel_margin_loss index_put repeat matmul_backward
        affine_grid_generator_backward _thnn_fused_lstm_cell_backward_impl
    """,
    "op-plugin takes another way for what CANN would refuse": """
        _chunk_cat split_with_sizes_copy gru lstm scatter_reduce isin _masked_softmax
    """,
    "op-plugin has a narrower list of its own": """
        _linalg_svd random.default random.from upsample_bilinear2d
    """,
    "its function is shared with another op, or checks in a way that cannot be followed": """
        relu repeat_interleave bucketize _fft_c2c _fft_c2r _fft_r2c
    """,
    "quantized tensors are not emulated": "quantize_per_channel quantize_per_tensor",
    "it is for a later chip": "_scaled_mm _scaled_mm_v2",
}


def compare(checkouts):
    torch_npu, op_plugin = checkouts.of("Ascend/pytorch"), checkouts.of("Ascend/op-plugin")
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    kernels = registered_kernels(torch_npu, op_plugin, version)
    yield compare_fallbacks(kernels)
    yield compare_autocast(torch_npu)
    yield compare_checks(kernels, Cann(list(_repositories_of_cann(checkouts))))


def _repositories_of_cann(checkouts):
    yield checkouts.of("cann/ops-math")
    yield checkouts.of("cann/ops-nn")
    try:
        yield checkouts.of("cann/ops-cv")
    except MissingCheckout:
        return


def _torchs_overloads():
    names = torch._C._dispatch_get_all_op_names()
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def compare_fallbacks(kernels):
    """Compare each overload that needs a kernel with upstream's registrations."""
    compared, uncovered = 0, {}
    for name in _torchs_overloads():
        op = op_named(f"aten::{name}")
        computing = computing_overload(op)
        if is_made_of_other_ops(computing) or is_only_torchs_choice(op):
            continue
        compared += 1
        has_a_kernel = name in kernels or computing.name().removeprefix("aten::") in kernels
        if has_a_kernel and falls_back(op):
            uncovered[name] = "it has a kernel, but falls back here"
        elif not has_a_kernel and not falls_back(op):
            uncovered[name] = "it has no kernel, but does not fall back here"
    return Comparison("torch's overloads that need a kernel", compared, uncovered)


def compare_autocast(torch_npu):
    text = (torch_npu / "torch_npu/csrc/aten/AutoCastOps.cpp").read_text(encoding="utf-8")
    listed = re.findall(r"^\s*KERNEL_PRIVATEUSEONE\((\w+), (?:(\w+), )?(\w+)\)", text, re.MULTILINE)
    uncovered, known = {}, _torchs_overloads()
    for name, overload, policy in listed:
        full_name = f"{name}.{overload}" if overload else name
        row = row_of(name)
        is_cast = (overload or "default") in row.autocast_overloads
        is_right = is_cast and row.autocast.name == _PRECISIONS.get(policy)
        if not is_right and full_name in known and not _fails_anyway(full_name):
            uncovered[full_name] = f"autocast runs it as {policy}"
    return Comparison("ops that autocast acts on", len(listed), uncovered)


def _fails_anyway(name):
    op = op_named(f"aten::{name}")
    return falls_back(op) and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def compare_checks(kernels, cann):
    """Compare each row with what is checked by the functions that its overloads call."""
    excused = " ".join(_NOT_COMPARED.values()).split()
    calls_by_row = {}
    for name, calls in kernels.items():
        # An op on lists runs as the op on each tensor, wherever its own kernel would refuse.
        if not name.startswith("_foreach_"):
            calls_by_row.setdefault(row_of(name), {}).update(dict.fromkeys(calls))
    compared, uncovered = 0, {}
    for row, calls in calls_by_row.items():
        found = [checked for call in calls if (checked := cann.checks_of(call))]
        if found and row.name not in excused:
            compared += 1
            if why := _wrong_dtypes(row, found) or _wrong_dimensions(row, found):
                uncovered[row.name] = why
    return Comparison("torch's ops whose checks CANN shows", compared, uncovered)


def _wrong_dtypes(row, found):
    """Say what is wrong, unless the row has one of the lists that its first tensor is held to."""
    lists = [
        frozenset(_OF_CANN[name] for name in check.allowed if name in _OF_CANN)
        for checked in found
        for check in _checks_of_the_input(checked)
    ]
    if not lists:
        return None
    if row.accepts is None:
        return f"it takes only {_listed(lists[0])}"
    beyond = _BEYOND_THE_LIST.get(row.name, frozenset())
    differences = (row.accepts.dtypes ^ (dtypes | beyond) for dtypes in lists)
    nearest = min(differences, key=len)
    return f"the lists differ in {_listed(nearest)}" if nearest else None


def _checks_of_the_input(checked):
    """Return the checks of the first tensor's dtype, or if there are none, those of any other."""
    checks = [check for check in checked.checks if isinstance(check.allowed, frozenset)]
    first = {"self", *checked.tensors[:1]}
    return [check for check in checks if first & set(re.findall(r"\w+", check.subject))] or checks


def _wrong_dimensions(row, found):
    limits = [check for one in found for check in one.checks if isinstance(check.allowed, int)]
    ours = row.accepts and row.accepts.dimensions
    # A lower limit is the op's own shape, which torch checks too.
    certain = {check.allowed for check in limits if check.is_certain and 6 <= check.allowed <= 8}
    if row.accepts and certain and ours not in certain:
        return f"it takes at most {min(certain)} dimensions"
    return None


def _listed(dtypes):
    return ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
