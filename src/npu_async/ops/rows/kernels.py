"""Which of torch's ops have a kernel on hardware, as op-plugin and torch_npu register them.

Ops that torch makes of other ops need none, and are left out. `benchmarks/audit` checks the lists.
"""

# A name stands for all overloads and the in-place form.
_WITH_A_KERNEL = """
    abs acos acosh adaptive_avg_pool2d _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    adaptive_avg_pool3d _adaptive_avg_pool3d adaptive_avg_pool3d_backward
    _adaptive_avg_pool3d_backward adaptive_max_pool2d adaptive_max_pool2d_backward
    adaptive_max_pool3d adaptive_max_pool3d_backward add _add_relu addbmm addcdiv addcmul addmm
    _addmm_activation addmv all amax amin aminmax _aminmax _amp_foreach_non_finite_check_and_unscale
    _amp_update_scale angle any arange argmax argmin as_strided asin asinh atan atan2 atanh
    avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward baddbmm batch_norm_backward_elemt
    batch_norm_backward_reduce batch_norm_elemt batch_norm_gather_stats_with_counts batch_norm_stats
    bernoulli binary_cross_entropy binary_cross_entropy_backward bincount bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bucketize cat
    _cdist_backward _cdist_forward ceil channel_shuffle clamp clamp_max clamp_min col2im complex
    _conv_depthwise2d _copy_from_and_resize cos cosh count_nonzero _ctc_loss _ctc_loss_backward
    _cummax_helper _cummin_helper cumprod cumsum div dot elu elu_backward _embedding_bag
    _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward embedding_dense_backward
    embedding_renorm empty empty_strided eq equal erf erfc erfinv exp exp2 expm1 exponential eye
    _fft_c2c _fft_c2r _fft_r2c fill flip floor floor_divide fmod frac _fused_adamw _fused_sdp_choice
    _fused_sgd gather gcd ge gelu gelu_backward glu glu_backward grid_sampler_2d
    grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward gt hardshrink
    hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward histc __ilshift__ im2col index index_add index_copy index_fill _index_put_impl
    index_select __irshift__ is_set_to isin isnan isneginf isposinf kthvalue le leaky_relu
    leaky_relu_backward lerp linalg_cross linalg_qr linalg_solve_triangular _linalg_svd
    linalg_vector_norm linspace _local_scalar_dense log log10 log1p log2 log_sigmoid_backward
    log_sigmoid_forward _log_softmax _log_softmax_backward_data logaddexp logaddexp2 logical_and
    logical_not logical_or logical_xor logit logit_backward logspace __lshift__ lt masked_fill
    _masked_scale masked_scatter masked_select _masked_softmax matmul_backward max
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward max_unpool2d max_unpool3d maximum mean median min minimum mish
    mm mse_loss mse_loss_backward mul multilabel_margin_loss_forward multinomial nan_to_num
    nanmedian nansum native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    native_dropout native_dropout_backward native_group_norm_backward native_layer_norm_backward
    _native_multi_head_attention ne neg nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward nonzero norm normal _pdist_forward polar pow _prelu_kernel
    _prelu_kernel_backward prod put quantize_per_channel quantize_per_tensor random randperm range
    reciprocal record_stream reflection_pad1d reflection_pad1d_backward reflection_pad2d
    reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward relu remainder renorm
    repeat_interleave replication_pad1d replication_pad1d_backward replication_pad2d
    replication_pad2d_backward replication_pad3d replication_pad3d_backward _reshape_alias resize
    roll round rrelu_with_noise __rshift__ rsqrt rsub _scaled_grouped_mm _scaled_grouped_mm_v2
    _scaled_mm _scaled_mm_v2 scatter scatter_add scatter_reduce searchsorted set sgn sigmoid
    sigmoid_backward sign signbit silu silu_backward sin sinc sinh _slow_conv2d_backward
    _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_transpose2d
    smooth_l1_loss smooth_l1_loss_backward _softmax _softmax_backward_data softplus
    softplus_backward softshrink softshrink_backward sort sqrt std std_mean sub sum take tan tanh
    tanh_backward _thnn_fused_gru_cell _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl
    threshold threshold_backward _to_sparse topk trace _transform_bias_rescale_qkv triangular_solve
    tril tril_indices triu triu_indices trunc unfold unfold_backward uniform _unique _unique2
    unique_consecutive unique_dim upsample_bicubic2d _upsample_bicubic2d_aa
    _upsample_bicubic2d_aa_backward upsample_bicubic2d_backward upsample_bilinear2d
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward upsample_bilinear2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward
    upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward
    _upsample_nearest_exact1d _upsample_nearest_exact1d_backward _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d _upsample_nearest_exact3d_backward
    upsample_trilinear3d upsample_trilinear3d_backward var var_mean vdot view view_as_complex
    view_as_real where xlogy zero
"""
# These overloads of the ops above have none.
_LEFT_OUT = """
    _add_relu.Scalar _add_relu_.Scalar _ctc_loss.Tensor _ctc_loss_backward.Tensor
    _fused_adamw_.tensor_lr _native_batch_norm_legit.no_stats _native_batch_norm_legit.no_stats_out
    _native_batch_norm_legit.out _scaled_mm.out _scaled_mm_v2.out _slow_conv2d_backward.grad_input
    gelu_backward.grad_input hardsigmoid_backward.grad_input index.Tensor_out max.unary_out
    min.unary_out nanmedian.dim_values quantize_per_tensor.tensor_qparams
    quantize_per_tensor.tensors scatter.reduce scatter.reduce_out scatter.value_reduce
    scatter.value_reduce_out scatter_.reduce scatter_.value_reduce scatter_add.out
    searchsorted.Scalar_out threshold_backward.grad_input upsample_linear1d_backward.grad_input
"""

WITH_A_KERNEL = frozenset(_WITH_A_KERNEL.split())
LEFT_OUT = frozenset(_LEFT_OUT.split())
