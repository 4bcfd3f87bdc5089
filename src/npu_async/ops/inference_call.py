"""A call of attention for inference: its sequences, and what hardware refuses of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from npu_async.ops import attention, inference_quantization
from npu_async.ops.declare import need, not_emulated, note
from npu_async.ops.dtypes import FLOATS, need_dtypes, need_shape
from npu_async.ops.inference_quantization import Antiquant
from npu_async.ops.kernel import Arguments

_LAYOUTS = (
    "BSH BSND BNSD TND NTD NSD BNSD_BSND BSH_BNSD BSND_BNSD NTD_TND BSH_NBSD BSND_NBSD BNSD_NBSD "
    "TND_NTD"
).split()
WHOLE_MASK, _LAST_MODE = 1, 4  # values of sparse_mode
_WIDEST_HEAD = 512
_PACKED_HEADS = (128, 192, 512)


@dataclass(frozen=True)
class Call:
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
    learnable_sink: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: Sequence[int] | None = None
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    antiquant_mode: int | None = None
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    key_antiquant_mode: int | None = None
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    value_antiquant_mode: int | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Call":
        return cls(**{name: arguments[name] for name in TAKEN if name in arguments})

    @property
    def antiquants(self) -> list[Antiquant]:
        """The factors of the keys and of the values. Separate ones take precedence."""
        if self.key_antiquant_scale is None and self.antiquant_scale is not None:
            both = self.antiquant_scale, self.antiquant_offset, self.antiquant_mode
            return inference_quantization.of_both(*both)
        return [
            Antiquant(self.key_antiquant_scale, self.key_antiquant_offset, self.key_antiquant_mode),
            Antiquant(
                self.value_antiquant_scale, self.value_antiquant_offset, self.value_antiquant_mode
            ),
        ]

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
            rows = padded(queries, self.batch, self.tokens_of(self.query))
        if self.block_table is not None:
            need(keys, "a block_table needs actual_seq_lengths_kv")
            columns = padded(keys, len(rows), self.block_table.shape[1] * self.block_size)
        elif self.is_packed:
            need(len(keys) == len(rows), "the two lists of lengths differ in length")
            columns = _packed(keys, self.tokens_of(self.key), "keyT", "actualSeqenceLengthKV")
        else:
            columns = padded(keys, self.batch, self.tokens_of(self.key))
        return list(zip(rows, columns, strict=True))


TAKEN = [field.name for field in fields(Call)]


def _packed(ends: Sequence[int], tokens: int, name: str, name_of_ends: str) -> list[slice]:
    text = f"{name}({tokens}) must be equal to the last element of {name_of_ends}({ends[-1]})"
    need(ends[-1] == tokens, text)
    return attention.spans(ends, tokens) if tokens else [slice(0, 0)] * len(ends)


def padded(lengths: Sequence[int], batch: int, most: int) -> list[slice]:
    """Return the tokens that count in each sequence. One length stands for all, as does none."""
    if len(lengths) <= 1:
        lengths = [*(lengths or [most])] * batch
    need(len(lengths) >= batch, f"there are {batch} sequences, and {len(lengths)} lengths")
    lengths = lengths[:batch]
    need(all(0 <= length <= most for length in lengths), f"a length is not within 0 to {most}")
    return [slice(0, length) for length in lengths]


def check(call: Call) -> None:
    text = f"layout only support {', '.join(_LAYOUTS)}, but got {call.input_layout}"
    need(call.input_layout in _LAYOUTS, text)
    text = "query's dim should be consistent with that of Layout"
    need(call.query.dim() == len(call.layout), text)
    need(call.num_heads > 0, f"num_heads should be greater than 0, not {call.num_heads}")
    need(call.key_heads > 0, f"num_key_value_heads should not be {call.key_heads}")
    _check_dtypes(call)
    _check_prefix_and_sink(call)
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
        if call.atten_mask is not None and (call.is_decoding or call.sparse_mode <= WHOLE_MASK):
            slots = call.block_table.shape[1] * call.block_size
            text = f"atten_mask should cover the {slots} keys that block_table has room for"
            need(call.atten_mask.shape[-1] >= slots, text)


def _check_dtypes(call: Call) -> None:
    is_quantized = call.query.dtype == torch.int8
    if call.key.dtype == torch.int32 or (
        call.key.dtype == torch.int8 and call.key_rope is not None
    ):
        raise not_emulated("keys of int4, or of int8 with rotary parts")
    need_dtypes((*FLOATS, torch.int8), call.query)
    need_dtypes((call.query.dtype,), call.query_rope, call.key_rope)
    need_dtypes((call.query.dtype, torch.int8), call.key)
    need_dtypes((call.key.dtype,), call.value, call.key_shared_prefix, call.value_shared_prefix)
    if is_quantized:
        text = "a query of int8 is not for decoding, pages or a shared prefix"
        is_plain = call.block_table is None and call.key_shared_prefix is None
        need(is_plain and not call.is_decoding, text)
    else:
        of_int8 = call.dequant_scale1, call.quant_scale1, call.dequant_scale2
        need(all(scale is None for scale in of_int8), "those scales are for a query of int8")
    for antiquant in call.antiquants:
        if call.key.dtype != call.query.dtype:
            antiquant.check(call.query)
        else:
            need(antiquant.scale is None, "antiquant scales are for keys and values of int8")


def _check_prefix_and_sink(call: Call) -> None:
    prefixes = call.key_shared_prefix, call.value_shared_prefix
    need((prefixes[0] is None) == (prefixes[1] is None), "the two shared prefixes go together")
    if prefixes[0] is not None:
        is_plain = call.block_table is None and call.query_rope is None and not call.is_packed
        need(is_plain, "a shared prefix is not for pages, rotary parts or packed sequences")
    if call.learnable_sink is not None:
        need_dtypes(FLOATS, call.learnable_sink)
        need_shape("learnable_sink", call.learnable_sink, [call.num_heads])


def _block_sizes_for(call: Call) -> tuple[int, int]:
    """Return the unit and the limit of a page's tokens, which differ among hardware's kernels."""
    if call.is_packed or call.query_rope is not None:
        return 16, 1024
    return (16, 512) if call.is_decoding else (128, 512)


def note_dtype(query: Tensor) -> None:
    if query.dtype == torch.float32:
        note("was given float32, which hardware refuses; it needs float16 or bfloat16")


def note_limits(arguments: Arguments) -> None:
    """Say where a call passes hardware's limits. It is let through, for the sake of tiny models."""
    call = Call.of(arguments)
    note_dtype(call.query)
    width = call.query.shape[-1] // (call.num_heads if call.layout == "BSH" else 1)
    if call.is_packed and width not in _PACKED_HEADS:
        note(f"was given packed heads of {width}, and hardware's manual allows {_PACKED_HEADS}")
    elif width > _WIDEST_HEAD:
        note(f"was given heads of {width}, and hardware takes at most {_WIDEST_HEAD}")
