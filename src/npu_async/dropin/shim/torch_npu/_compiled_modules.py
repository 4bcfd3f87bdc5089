"""Stands in for compiled modules that link to CANN and torch_npu, and so cannot be loaded."""

import functools
import importlib.abc
import importlib.machinery
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from npu_async.ops import catalog
from torch_npu import _sleep_allocator
from torch_npu._operators import define, define_missing


class _Compiled(NamedTuple):
    """What a compiled module has. Each operator that is not emulated gets a stand-in."""

    functions: dict[str, Callable[..., Any]]
    library: str  # the namespace that it adds to `torch.ops`
    operators: str


_SERVED = {
    "vllm_ascend.vllm_ascend_C": _Compiled(
        _sleep_allocator.FUNCTIONS,
        "_C_ascend",
        """
        batch_matmul_transpose bgmv_expand bgmv_shrink chunk_fwd_o chunk_gated_delta_rule_fwd_h
        compressor compressor_metadata compressor_metadata_out device_print device_print_tensor
        dispatch_ffn_combine dispatch_gmm_combine_decode get_masked_input_and_mask
        get_npu_storage_shape grouped_matmul_swiglu_quant grouped_matmul_swiglu_quant_v2
        grouped_matmul_swiglu_quant_weight_nz grouped_matmul_swiglu_quant_weight_nz_tensor_list
        indexer_compress_epilog indexer_compress_epilog_v2 inplace_partial_rotary_mul
        kv_compress_epilog matmul_allreduce_add_rmsnorm mla_preprocess moe_gating_top_k
        moe_gating_top_k_hash moe_grouped_matmul npu_add_rms_norm_bias npu_causal_conv1d_custom
        npu_copy_and_expand_eagle_inputs npu_dequant_swiglu_quant npu_fused_gdn_gating
        npu_gemma_rms_norm npu_hamming_dist_top_k npu_hc_post npu_hc_pre npu_hc_pre_inv_rms
        npu_hc_pre_sinkhorn npu_hc_pre_v2 npu_kv_quant_sparse_attn_sharedkv
        npu_kv_quant_sparse_attn_sharedkv_metadata npu_kv_quant_sparse_flash_attention
        npu_lightning_indexer npu_lightning_indexer_quant npu_load_index_kv_cache
        npu_moe_init_routing_custom npu_ngram_spec_decode npu_recurrent_gated_delta_rule
        npu_reshape_and_cache_bnsd npu_rms_norm_dynamic_quant npu_scatter_nd_update_v2
        npu_sign_bits_pack npu_sparse_attn_sharedkv npu_sparse_attn_sharedkv_metadata
        npu_sparse_flash_attention npu_swiglu_group_quant npu_vllm_quant_lightning_indexer
        npu_vllm_quant_lightning_indexer_metadata sgmv_expand sgmv_shrink store_kv_block
        store_kv_block_metadata swap_blocks swap_blocks_batch transpose_kv_cache_by_block
        """,
    ),
}


class CompiledModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the emulated form of such a module, if the real one is installed."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object, **__: object) -> Any:
        real = importlib.machinery.PathFinder.find_spec(name, path) if name in _SERVED else None
        if real is not None:
            real.loader = self
        return real

    def exec_module(self, module: ModuleType) -> None:
        functions, library, operators = _SERVED[module.__name__]
        vars(module).update(functions)
        _define_operators(library, operators)


@functools.cache  # A module may be imported anew, and an operator can be defined only once.
def _define_operators(library: str, names: str) -> None:
    emulated = {row.name: row for row in catalog.operators_of_extension(library)}
    for name in names.split():
        if name in emulated:
            define(emulated[name])
        else:
            define_missing(library, name)
