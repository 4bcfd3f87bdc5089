"""What attention for inference computes and refuses, over padded, packed or paged keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_async.ops import attention, attention_masks, cube_costs
from npu_async.ops.costs import Cost, CostCall, bytes_of
from npu_async.ops.declare import need, not_emulated, note
from npu_async.ops.dtypes import need_dtypes, need_floats
from npu_async.ops.kernel import Arguments

_LAYOUTS = (
    "BSH BSND BNSD TND NTD NSD BNSD_BSND BSH_BNSD BSND_BNSD NTD_TND BSH_NBSD BSND_NBSD BNSD_NBSD "
    "TND_NTD"
).split()
_WHOLE_MASK, _LAST_MODE = 1, 4  # values of sparse_mode
_WIDEST_HEAD = 512
_PACKED_HEADS = (128, 192, 512)


@dataclass(frozen=True)
class _Call:
    """The arguments of one call, under upstream's names."""

    query: Tensor
    key: Tensor
    value: Tensor
    atten_mask: Tensor | None
    actual_seq_lengths: Sequence[int] | None
    actual_seq_lengths_kv: Sequence[int] | None
    block_table: Tensor | None
    query_rope: Tensor | None
    key_rope: Tensor | None
    num_heads: int
    scale: float
    pre_tokens: int
    next_tokens: int
    input_layout: str
    num_key_value_heads: int
    sparse_mode: int
    block_size: int
    softmax_lse_flag: bool

    @property
    def layout(self) -> str:
        """The layout of the inputs. What follows an underscore is the output's."""
        return self.input_layout.partition("_")[0]

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @property
    def is_packed(self) -> bool:
        return "T" in self.layout

    @property
    def is_decoding(self) -> bool:
        """Whether each padded sequence has one query, for which hardware has another kernel."""
        return not self.is_packed and self.tokens_of(self.query) == 1 and self.query_rope is None

    @property
    def batch(self) -> int:
        return self.query.shape[0] if "B" in self.layout else 1

    def tokens_of(self, tensor: Tensor) -> int:
        return tensor.shape[self.layout.index("T" if self.is_packed else "S")]

    def sequences(self) -> list[tuple[slice, slice]]:
        """Return where each sequence's queries and keys are, among its batch entry's or pages'."""
        queries, keys = self.actual_seq_lengths or (), self.actual_seq_lengths_kv or ()
        if self.is_packed:
            need(queries and keys, "TND needs actual_seq_lengths and actual_seq_lengths_kv")
            rows = _packed(queries, self.tokens_of(self.query), "queryT", "actualSequenceLengthQ")
        else:
            queries = () if self.is_decoding else queries
            rows = _padded(queries, self.batch, self.tokens_of(self.query))
        if self.block_table is not None:
            need(keys, "a block_table needs actual_seq_lengths_kv")
            columns = _padded(keys, len(rows), self.block_table.shape[1] * self.block_size)
        elif self.is_packed:
            need(len(keys) == len(rows), "the two lists of lengths differ in length")
            columns = _packed(keys, self.tokens_of(self.key), "keyT", "actualSeqenceLengthKV")
        else:
            columns = _padded(keys, self.batch, self.tokens_of(self.key))
        return list(zip(rows, columns, strict=True))


TAKEN = [field.name for field in fields(_Call)]


def _packed(ends: Sequence[int], tokens: int, name: str, name_of_ends: str) -> list[slice]:
    text = f"{name}({tokens}) must be equal to the last element of {name_of_ends}({ends[-1]})"
    need(ends[-1] == tokens, text)
    return attention.spans(ends, tokens) if tokens else [slice(0, 0)] * len(ends)


def _padded(lengths: Sequence[int], batch: int, most: int) -> list[slice]:
    """Return the tokens that count in each sequence. One length stands for all, as does none."""
    if len(lengths) <= 1:
        lengths = [*(lengths or [most])] * batch
    need(len(lengths) >= batch, f"there are {batch} sequences, and {len(lengths)} lengths")
    lengths = lengths[:batch]
    need(all(0 <= length <= most for length in lengths), f"a length is not within 0 to {most}")
    return [slice(0, length) for length in lengths]


def _check(call: _Call) -> None:
    text = f"layout only support {', '.join(_LAYOUTS)}, but got {call.input_layout}"
    need(call.input_layout in _LAYOUTS, text)
    text = "query's dim should be consistent with that of Layout"
    need(call.query.dim() == len(call.layout), text)
    need(call.num_heads > 0, f"num_heads should be greater than 0, not {call.num_heads}")
    need(call.key_heads > 0, f"num_key_value_heads should not be {call.key_heads}")
    if not call.key.is_floating_point():
        raise not_emulated("quantized keys")
    need_floats(call.query)
    need_dtypes((call.query.dtype,), call.key, call.value, call.query_rope, call.key_rope)
    need((call.query_rope is None) == (call.key_rope is None), "the two ropes go together")
    if not call.is_decoding:
        need(0 <= call.sparse_mode <= _LAST_MODE, f"sparse_mode {call.sparse_mode} is not 0 to 4")
        text = f"sparse_mode={call.sparse_mode} needs an atten_mask"
        need(call.atten_mask is not None or not call.sparse_mode, text)
    need_dtypes((torch.bool, torch.int8, torch.uint8), call.atten_mask)
    if call.block_table is not None:
        need_dtypes((torch.int32,), call.block_table)
        need(call.block_table.dim() == 2, "block_table should have 2 dimensions")
        unit, most = _block_sizes_for(call)
        text = f"block_size should be a multiple of {unit} up to {most}, not {call.block_size}"
        need(0 < call.block_size <= most and call.block_size % unit == 0, text)
        if call.atten_mask is not None and (call.is_decoding or call.sparse_mode <= _WHOLE_MASK):
            slots = call.block_table.shape[1] * call.block_size
            text = f"atten_mask should cover the {slots} keys that block_table has room for"
            need(call.atten_mask.shape[-1] >= slots, text)


def _block_sizes_for(call: _Call) -> tuple[int, int]:
    """Return the unit and the limit of a page's tokens, which differ among hardware's kernels."""
    if call.is_packed or call.query_rope is not None:
        return 16, 1024
    return (16, 512) if call.is_decoding else (128, 512)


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


def _keys_of(call: _Call, tensor: Tensor, sequence: int, columns: slice) -> Tensor:
    """Return one sequence's keys, values or rotary parts as [N, S, D], from its pages if any."""
    if call.block_table is None:
        entries = _by_head(tensor, call.layout, call.key_heads)
        need(len(entries) == call.batch, "query, key and value differ in their batch")
        return entries[0 if call.is_packed else sequence, :, columns]
    if tensor.dim() == 5:
        raise not_emulated("pages in the format NZ")
    pages = _by_head(tensor, "BSH" if tensor.dim() == 3 else "BNSD", call.key_heads)
    need(pages.shape[2] == call.block_size, f"the pages hold {pages.shape[2]}, not block_size")
    need(sequence < len(call.block_table), "block_table needs a row for each sequence")
    own = call.block_table[sequence, : math.ceil(columns.stop / call.block_size)]
    return pages.index_select(0, own).transpose(0, 1).flatten(1, 2)[:, columns]


def _options_for(call: _Call, sequence: int, rows: int, columns: int) -> attention.Options:
    """Return the options of one sequence, with its own part of the mask."""
    mask, mode = call.atten_mask, _WHOLE_MASK if call.is_decoding else call.sparse_mode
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
        scale=call.scale,
        pre_tokens=call.pre_tokens,
        next_tokens=call.next_tokens,
        sparse_mode=mode,
    )


def attend(**arguments: Any) -> tuple[Tensor, Tensor]:
    """Attend within each sequence. A row with no keys, or of padding, is zeros and sums to inf."""
    call = _Call(**arguments)
    _check(call)
    queries = _by_head(call.query, call.layout, call.num_heads)
    if call.query_rope is not None:
        queries = torch.cat([queries, _by_head(call.query_rope, call.layout, call.num_heads)], -1)
    results = []
    for sequence, (rows, columns) in enumerate(call.sequences()):
        query = queries[0 if call.is_packed else sequence, :, rows]
        key, value = (_keys_of(call, part, sequence, columns) for part in (call.key, call.value))
        if call.key_rope is not None:
            key = torch.cat([key, _keys_of(call, call.key_rope, sequence, columns)], -1)
        options = _options_for(call, sequence, query.shape[1], key.shape[1])
        output, largest, total = attention.attend(query[None], key[None], value[None], options)
        padding = (0, 0, 0, 0 if call.is_packed else queries.shape[2] - query.shape[1])
        has_no_keys = largest == torch.finfo(largest.dtype).min
        sums = (largest + total.log()).masked_fill(has_no_keys, math.inf)[..., :1]
        results.append((F.pad(output, padding), F.pad(sums, padding, value=math.inf)))
    output, sums = (
        torch.cat(parts, 2 if call.is_packed else 0) for parts in zip(*results, strict=True)
    )
    output = _in_layout(output, call.input_layout.rpartition("_")[2])
    if not call.softmax_lse_flag:
        return output, sums.new_empty(0)
    return output, _in_layout(sums, "TND" if call.is_packed else "BNSD")


def cost(cost_call: CostCall) -> Cost:
    """Of a cache of pages only those of the sequences are read, which bounds decoding."""
    call = _Call(**{name: cost_call.arguments[name] for name in TAKEN})
    sizes = [(rows.stop - rows.start, keys.stop - keys.start) for rows, keys in call.sequences()]
    scores = sum(cube_costs.computed_scores(cost_call.arguments, *size) for size in sizes)
    widths = sum(
        part.shape[-1] // (call.key_heads if part.dim() == 3 and _is_flat(call) else 1)
        for part in (call.key, call.value, call.key_rope)
        if part is not None
    )
    itemsize = call.query.itemsize
    work = cube_costs.attention_of(call.num_heads * scores, widths, itemsize, is_backward=False)
    of_keys = sum(keys for _, keys in sizes) * call.key_heads * widths * itemsize
    return work._replace(nbytes=of_keys + bytes_of([call.query, *cost_call.written]))


def _is_flat(call: _Call) -> bool:
    """Return whether keys of three dimensions have all heads in the last."""
    return call.layout == "BSH" or call.block_table is not None


def attend_into(out: list[Tensor], **arguments: Any) -> None:
    need(len(out) == 2, f"out should hold attention_out and softmax_lse, not {len(out)} tensors")
    output, sums = attend(**arguments)
    pairs = [(out[0], output), (out[1], sums)]
    for target, result in pairs if arguments["softmax_lse_flag"] else pairs[:1]:
        wanted = f"{list(result.shape)} in {result.dtype}"
        text = f"out should be {wanted}, not {list(target.shape)} in {target.dtype}"
        need((target.shape, target.dtype) == (result.shape, result.dtype), text)
        target.copy_(result)


def note_dtype(query: Tensor) -> None:
    if query.dtype == torch.float32:
        note("was given float32, which hardware refuses; it needs float16 or bfloat16")


def note_limits(arguments: Arguments) -> None:
    """Say where a call passes hardware's limits. It is let through, for the sake of tiny models."""
    call = _Call(**{name: arguments[name] for name in TAKEN})
    note_dtype(call.query)
    width = call.query.shape[-1] // (call.num_heads if call.layout == "BSH" else 1)
    if call.is_packed and width not in _PACKED_HEADS:
        note(f"was given packed heads of {width}, and hardware's manual allows {_PACKED_HEADS}")
    elif width > _WIDEST_HEAD:
        note(f"was given heads of {width}, and hardware takes at most {_WIDEST_HEAD}")
