"""Makes calls for each row of the op table from the ops' schemas.

The arguments are small and simple, so some ops reject them. Such an error is an answer too.
"""

import functools
from typing import NamedTuple

import torch

from npu_async.ops.overloads import composed_kernel, names_with_a_cpu_kernel, overloads_of
from npu_async.ops.row import Bound

DTYPES = [
    getattr(torch, name)
    for name in "float32 float16 bfloat16 float64 uint8 int32 int64 bool complex64".split()
]
INDICES = ("index", "indices", "target", "repeats")
WITH_VALUES_AS_TARGETS = """
    binary_cross_entropy_with_logits kl_div mse_loss smooth_l1_loss soft_margin_loss
""".split()
ONE_KERNEL = names_with_a_cpu_kernel()
MASKS = ("mask", "condition")
ZEROS = ("dim", "padding", "output_padding", "reduction", "diagonal", "start", "padding_idx")


class Form(NamedTuple):
    """One way to fill in an op's arguments."""

    dtype: torch.dtype = torch.float32
    shape: tuple = (2, 2)
    index_dtype: torch.dtype = torch.int64
    last_dtype: torch.dtype | None = None  # of the last tensor, if that is to differ
    is_transposed: bool = False
    is_channels_last: bool = False
    has_bad_index: bool = False
    autocast: bool = False


def forms_for(row, op):
    """Return the forms in which each fact of the row shows."""
    refused = [dtype for dtype in DTYPES if row.accepts and dtype not in row.accepts.dtypes]
    accepted = next(dtype for dtype in DTYPES if dtype not in refused)
    nine_dimensions = Form(accepted, (2, 2) + (1,) * 7, is_transposed=True)
    forms = [Form(dtype) for dtype in refused[:1]]
    # A script makes a tensor of a number with a kernel of its own, which would refuse it first.
    if (
        row.accepts
        and not refused
        and (op.name() in ONE_KERNEL or "Scalar " not in str(op._schema))
    ):
        forms = [Form(torch.float8_e5m2fnuz)]
    if row.name.endswith("norm_backward"):  # it would read out of bounds if it were not refused
        return [*forms, nine_dimensions] if row.accepts and row.accepts.dimensions else forms
    forms += [Form(accepted), nine_dimensions]
    # A further step on the failed device would end its launch thread for good.
    if row.indices and op.name() in ONE_KERNEL:
        images = [(2, 2, 2, 2)] if row.indices.bound in (Bound.CLASSES, Bound.OUTPUT_SIZE) else []
        forms += [Form(shape=shape, has_bad_index=True) for shape in ((2,), (2, 2), *images)]
    if op._schema.is_mutable and any(not other._schema.is_mutable for other in ops_for(row)):
        return forms  # its functional form gets the rest
    forms += [Form(dtype) for dtype in DTYPES[1:] if dtype not in refused[:1]]
    forms += [Form(shape=(2,) * count) for count in (1, 3, 4)]
    forms += [Form(is_transposed=True), Form(torch.bfloat16, autocast=True)]
    if row.takes_int32:
        forms += [Form(shape=shape, index_dtype=torch.int32) for shape in ((2,), (2, 2))]
    if row.multiplies or row.autocast:
        forms += [Form(torch.float16, last_dtype=torch.float32)]
    if row.channels_last_error:
        forms += [Form(shape=(2, 2, 2, 2), is_channels_last=True)]
    if row.autocast:
        shapes = [(2,) * count for count in (1, 2, 3, 4, 5)]
        dtypes = torch.float32, torch.bfloat16
        forms += [Form(dtype, shape, autocast=True) for dtype in dtypes for shape in shapes]
    return forms


def _tensor(name, form):
    count = torch.Size(form.shape).numel()
    if name in INDICES:
        shape = form.shape[:1] if name in ("target", "repeats") else form.shape
        if name == "target" and len(form.shape) == 4:  # An image has a class for each pixel.
            shape += form.shape[2:]
        return torch.full(shape, 9 if form.has_bad_index else 0, dtype=form.index_dtype)
    if name in MASKS:
        return (torch.arange(count) % 2 == 0).view(form.shape)
    values = torch.linspace(0.25, 0.75, count)
    if not (form.dtype.is_floating_point or form.dtype.is_complex):
        values = values * 4
    tensor = values.to(form.dtype).view(form.shape)
    return (tensor.transpose(0, 1) if form.is_transposed else tensor).clone()


def _argument(formal, form):
    kind = str(formal.real_type)
    if formal.name == "memory_format" and form.is_channels_last:
        return torch.channels_last
    if formal.name in ("training", "train"):  # or a batch norm would read statistics that it lacks
        return True
    if formal.has_default_value():
        return formal.default_value if "MemoryFormat" not in kind else torch.contiguous_format
    if kind == "Tensor":
        return _tensor(formal.name, form)
    if kind in ("List[Tensor]", "List[Optional[Tensor]]"):
        return [_tensor(formal.name, form)]
    if kind.startswith("Optional"):
        return None
    if kind in ("List[int]", "List[SymInt]"):
        if formal.name == "size":
            return list(form.shape)
        return [0 if formal.name in ZEROS else 1] * (formal.N or 1)
    if kind == "List[bool]":
        return [True] * formal.N
    simple = {"float": 0.5, "bool": False, "ScalarType": torch.float64, "str": "sum"}
    return simple.get(kind, 0 if formal.name in ZEROS else 1)


def arguments_for(op, form):
    """Return the arguments by name, with host tensors."""
    arguments = {formal.name: _argument(formal, form) for formal in op._schema.arguments}
    if "size" in arguments and "dtype" in arguments:  # It makes a tensor, and is given none.
        arguments["dtype"] = form.dtype
    gates = {"aten::gru_cell": 3, "aten::lstm_cell": 4}.get(op.name())
    if gates:  # torch 2.7 crashes on weights with fewer rows
        for name in ("w_ih", "w_hh"):
            arguments[name] = torch.cat([arguments[name]] * gates)
        if gates == 4:
            arguments["hx"] *= 2
    if op._schema.name.removeprefix("aten::") in WITH_VALUES_AS_TARGETS:
        arguments["target"] = _tensor("self", form)
    if "offsets" in arguments and form.has_bad_index and len(form.shape) == 2:
        arguments["indices"] = arguments["indices"].flatten()
        arguments["offsets"] = torch.zeros(1, dtype=form.index_dtype)
    if form.last_dtype:
        for name in reversed(arguments):
            if isinstance(arguments[name], torch.Tensor) and arguments[name].numel():
                arguments[name] = arguments[name].to(form.last_dtype)
                break
    return arguments


@functools.cache
def ops_for(row):
    """Return the row's overloads that a CPU can compute, and that simple arguments can call."""
    return [
        op
        for op in overloads_of(row)
        if (
            composed_kernel(op)
            or torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
        )
        and not any(kind in str(op._schema) for kind in ("Dimname", "Storage", "Stream"))
    ]


def call(op, form, arguments, device):
    """Call the op with its tensors and its factory options on the device."""
    formals = op._schema.arguments
    args = [arguments[formal.name] for formal in formals if not formal.kwarg_only]
    kwargs = {formal.name: arguments[formal.name] for formal in formals if formal.kwarg_only}
    if "device" in kwargs:
        kwargs["device"] = torch.device(device)
    with torch.autocast(device, torch.float16, enabled=form.autocast):
        return op(*args, **kwargs)
