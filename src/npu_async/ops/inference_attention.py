"""What attention for inference computes, over padded, packed or paged keys."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_async.ops import attention, attention_masks, cube_costs, inference_quantization
from npu_async.ops.costs import Cost, CostCall, bytes_of
from npu_async.ops.declare import need
from npu_async.ops.dtypes import wide
from npu_async.ops.inference_call import WHOLE_MASK, Call, check, padded
from npu_async.ops.inference_quantization import single_scale


def _by_head(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view in the layout BNSD. Packed tokens are one entry of the batch."""
    text = f"a tensor of {list(tensor.shape)} does not have {heads} heads in the layout {layout}"
    need(tensor.dim() == len(layout), text)
    if layout == "BSH":
        need(tensor.shape[2] % heads == 0, text)
        tensor, layout = tensor.unflatten(2, (heads, tensor.shape[2] // heads)), "BSND"
    if "B" not in layout:
        tensor, layout = tensor[None], "B" + layout.replace("T", "S")
    need(tensor.shape[layout.index("N")] == heads, text)
    return tensor.permute([layout.index(axis) for axis in "BNSD"])


def _in_layout(tensor: Tensor, layout: str) -> Tensor:
    """Undo `_by_head`."""
    if layout == "BSH":
        return _in_layout(tensor, "BSND").flatten(2)
    if "B" not in layout:
        return _in_layout(tensor, "B" + layout.replace("T", "S"))[0]
    return tensor.permute(["BNSD".index(axis) for axis in layout])


def _keys_of(call: Call, tensor: Tensor, sequence: int, columns: slice) -> Tensor:
    """Return one sequence's keys, values or rotary parts as [N, S, D], from its pages if any."""
    if call.block_table is None:
        entries = _by_head(tensor, call.layout, call.key_heads)
        need(len(entries) == call.batch, "query, key and value differ in their batch")
        return entries[0 if call.is_packed else sequence, :, columns]
    need(sequence < len(call.block_table), "block_table needs a row for each sequence")
    own = call.block_table[sequence, : math.ceil(columns.stop / call.block_size)]
    pages = tensor.index_select(0, own)
    if pages.dim() == 5:  # In the format NZ, a page is cut into strips of its columns.
        pages = pages.transpose(2, 3).flatten(3)
    pages = _by_head(pages, "BSH" if pages.dim() == 3 else "BNSD", call.key_heads)
    need(pages.shape[2] == call.block_size, f"the pages hold {pages.shape[2]}, not block_size")
    return pages.transpose(0, 1).flatten(1, 2)[:, columns]


def _keys_and_values(call: Call, sequence: int, columns: slice) -> list[Tensor]:
    """Return all that one sequence attends to, in floats."""
    found, prefixes = [], (call.key_shared_prefix, call.value_shared_prefix)
    for part, prefix, antiquant in zip(
        (call.key, call.value), prefixes, call.antiquants, strict=True
    ):
        own = _keys_of(call, part, sequence, columns)
        if prefix is not None:
            shared = _by_head(prefix, call.layout, call.key_heads)
            need(len(shared) == 1, "a shared prefix should have a batch of 1")
            (tokens,) = padded(call.actual_shared_prefix_len or (), 1, shared.shape[2])
            own = torch.cat([shared[0, :, tokens], own], 1)
        found.append(wide(own) if antiquant.scale is None else antiquant.apply(own, sequence))
    if call.key_rope is not None:
        found[0] = torch.cat([found[0], _keys_of(call, call.key_rope, sequence, columns)], -1)
    return found


def _options_for(call: Call, sequence: int, rows: int, columns: int) -> attention.Options:
    """Return the options of one sequence, with its own part of the mask."""
    mask, mode = call.atten_mask, WHOLE_MASK if call.is_decoding else call.sparse_mode
    if mask is not None:
        need(2 <= mask.dim() <= 4, f"atten_mask should have 2 to 4 dimensions, not {mask.dim()}")
        if call.is_decoding and mask.dim() == 2:
            mask = mask[:, None]
        if mask.dim() > 2:
            text = f"atten_mask of {list(mask.shape)} has no one matrix for sequence {sequence}"
            entry = 0 if len(mask) == 1 else sequence
            need(entry < len(mask) and mask.shape[1:-2].numel() == 1, text)
            mask = mask[entry].view(mask.shape[-2:])
        mask = (mask[:rows, :columns] if attention_masks.is_whole(mode) else mask).bool()
    return attention.Options(
        call.num_heads,
        "BNSD",
        atten_mask=mask,
        sink=call.learnable_sink,
        scale=call.scale,
        pre_tokens=call.pre_tokens,
        next_tokens=call.next_tokens,
        sparse_mode=mode,
    )


def attend(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Attend within each sequence. A row with no keys, or of padding, is zeros and sums to inf."""
    call = Call(**arguments)
    check(call)
    queries = _by_head(call.query, call.layout, call.num_heads)
    if call.query_rope is not None:
        queries = torch.cat([queries, _by_head(call.query_rope, call.layout, call.num_heads)], -1)
    queries = wide(queries)
    if call.query.dtype == torch.int8:
        queries = queries * single_scale("dequant_scale1", call.dequant_scale1)
    results = []
    for sequence, (rows, columns) in enumerate(call.sequences()):
        query = queries[0 if call.is_packed else sequence, :, rows]
        key, value = _keys_and_values(call, sequence, columns)
        options = _options_for(call, sequence, query.shape[1], key.shape[1])
        output, largest, total = attention.attend(query[None], key[None], value[None], options)
        padding = (0, 0, 0, 0 if call.is_packed else queries.shape[2] - query.shape[1])
        has_no_keys = largest == torch.finfo(largest.dtype).min
        sums = (largest + total.log()).masked_fill(has_no_keys, math.inf)[..., :1]
        results.append((F.pad(output, padding), F.pad(sums, padding, value=math.inf)))
    output, sums = (
        torch.cat(parts, 2 if call.is_packed else 0) for parts in zip(*results, strict=True)
    )
    if call.query.dtype == torch.int8:  # Hardware also rounds the weights, block by block.
        output = output * single_scale("quant_scale1", call.quant_scale1)
        output = output * single_scale("dequant_scale2", call.dequant_scale2)
    output = inference_quantization.result(
        output, call.query, call.quant_scale2, call.quant_offset2
    )
    output = _in_layout(output, call.input_layout.rpartition("_")[2])
    if not call.softmax_lse_flag:
        return output, sums.new_empty(0)
    return output, _in_layout(sums, "TND" if call.is_packed else "BNSD")


def cost(cost_call: CostCall) -> Cost:
    """Of a cache of pages only those of the sequences are read, which bounds decoding."""
    call = Call.of(cost_call.arguments)
    sizes = [(rows.stop - rows.start, keys.stop - keys.start) for rows, keys in call.sequences()]
    scores = sum(cube_costs.computed_scores(cost_call.arguments, *size) for size in sizes)
    parts = call.key, call.value, call.key_rope
    widths = sum(_width_of(part, call) for part in parts if part is not None)
    itemsize = call.query.itemsize
    work = cube_costs.attention_of(call.num_heads * scores, widths, itemsize, is_backward=False)
    of_keys = sum(keys for _, keys in sizes) * call.key_heads * widths * call.key.itemsize
    return work._replace(nbytes=of_keys + bytes_of([call.query, *cost_call.written]))


def _width_of(keys: Tensor, call: Call) -> int:
    """Return the width of one head. Keys of three dimensions may have all heads in the last."""
    if keys.dim() == 5:
        return keys.shape[2] * keys.shape[4]
    is_flat = keys.dim() == 3 and (call.layout == "BSH" or call.block_table is not None)
    return keys.shape[-1] // (call.key_heads if is_flat else 1)


def attend_into(out: list[Tensor], **arguments: Any) -> None:
    need(len(out) == 2, f"out should hold attention_out and softmax_lse, not {len(out)} tensors")
    output, sums = attend(**arguments)
    pairs = [(out[0], output), (out[1], sums)]
    for target, result in pairs if arguments["softmax_lse_flag"] else pairs[:1]:
        wanted = f"{list(result.shape)} in {result.dtype}"
        text = f"out should be {wanted}, not {list(target.shape)} in {target.dtype}"
        need((target.shape, target.dtype) == (result.shape, result.dtype), text)
        target.copy_(result)
