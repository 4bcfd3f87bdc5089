"""Runs PyTorch's own OpInfo samples. NPU_ASYNC_ALL_OPS=1 takes every op, not a seeded sample."""

import contextlib
import os
import random
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

LEFT_OUT = {
    "torch_npu casts to float32 in place of float64": "double to float_power",
    "sparse tensors are not emulated": "to_sparse sparse.sampled_addmm sparse.mm.reduce",
    "its second tensor must stay on the CPU": "tensor_split",
    "it exists only for CUDA": """
        jiterator_unary jiterator_binary jiterator_4inputs_with_extra_args
        jiterator_binary_return_by_ref jiterator_2inputs_2outputs
    """,
}


def is_listed(op, exceptions):
    return op.full_name in " ".join(exceptions.values()).split()


def dtype_of(op):
    supported = op.supported_dtypes("cpu")
    wanted = (torch.float32, torch.int64, torch.complex64, torch.bool)
    return next((dtype for dtype in wanted if dtype in supported), None)


OPS = [op for op in op_db if dtype_of(op) and not is_listed(op, LEFT_OUT)]
if not os.environ.get("NPU_ASYNC_ALL_OPS"):
    OPS = random.Random(0).sample(OPS, 200)


def copy_to(device, value):
    """Copy an argument to a device. A tensor keeps its strides and its offset."""
    if not isinstance(value, torch.Tensor):
        return device if isinstance(value, str) and value == "cpu" else value
    storage = value.untyped_storage().clone().to(device=device)
    moved = torch.empty(0, dtype=value.dtype, device=device)
    moved.set_(storage, value.storage_offset(), value.shape, value.stride())
    moved = moved.conj() if value.is_conj() else moved
    return moved.requires_grad_(value.requires_grad)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def evaluate(op, sample, device, prepare=lambda tensor: None):
    """Run a sample in every form that the op has. Return the results and their devices."""
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = given = tree_map(lambda value: copy_to(device, value), given)
    for tensor in tensors(given):
        prepare(tensor)
    result = op(first, *args, **kwargs)
    outputs, inputs = tensors(result), tensors(given)
    seen = {"result": tree_leaves(result)}
    seen["views"] = [torch._C._is_alias_of(out, tensor) for out in outputs for tensor in inputs]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if differentiable := [out for out in outputs if out.requires_grad]:
        loss = sum((out.abs() if out.is_complex() else out).sum() for out in differentiable)
        seen["gradients"] = torch.autograd.grad(loss, leaves, allow_unused=True)
    with torch.no_grad():
        if op.supports_out and outputs:
            first, args, kwargs = tree_map(lambda x: x.detach() if tensors([x]) else x, given)
            outs = [out.new_empty(0) for out in outputs]  # so that they have to grow
            is_single = isinstance(result, torch.Tensor)
            with contextlib.suppress(RuntimeError, TypeError):  # but then on both, or keys differ
                op(first, *args, **kwargs, out=outs[0] if is_single else tuple(outs))
                seen["out"] = outs
        if op.inplace_variant and not sample.broadcasts_input and len(outputs) == 1:
            target = first.detach().clone()
            if target.dtype == result.dtype:
                op.inplace_variant(target, *args, **kwargs)
                seen["in place"] = target
    return seen, [out.device.type for out in outputs]


def samples_of(op, dtype):
    """Return the op's samples that the device takes, in a seeded order."""
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    return [
        sample
        for sample in random.Random(0).sample(samples, len(samples))
        if all(tensor.layout is torch.strided for tensor in tensors((sample.input, sample.args)))
        and "channels_last" not in str(sample.kwargs.get("memory_format"))  # it is refused
    ]
