"""The overloads that autocast acts on, by the precision in which it runs them."""

from npu_async.ops.row import Autocast

PRECISIONS = {
    Autocast.LOW: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d.input conv_transpose3d.input _convolution
        _convolution.deprecated convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
        lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
        _thnn_fused_gru_cell _thnn_fused_lstm_cell
    """,
    Autocast.FLOAT32: """
        acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
        cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss
        huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss
        mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d
        norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist poisson_nll_loss
        pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar reciprocal renorm rsqrt sinh smooth_l1_loss
        soft_margin_loss softplus tan triplet_margin_loss
    """,
    Autocast.FLOAT32_UNLESS_GIVEN: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
        log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList
    """,
    Autocast.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
    """,
    Autocast.REFUSED: """
        binary_cross_entropy
    """,
}
