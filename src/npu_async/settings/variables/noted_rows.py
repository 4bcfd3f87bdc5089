"""The table's rows for variables that matter on hardware, and only get a note here."""

from npu_async.settings.variables import parsers
from npu_async.settings.variables.parsers import boolean, digits, integer, level, one_of
from npu_async.settings.variables.row import Reader, Row

_C10D, _HCCL = Reader.C10D, Reader.HCCL

OF_TORCH_NPU = (
    Row("PER_STREAM_QUEUE", "A task queue for each stream"),
    Row("PYTORCH_NO_NPU_MEMORY_CACHING", "No caching allocator"),
    Row("OOM_SNAPSHOT_ENABLE OOM_SNAPSHOT_PATH", "A snapshot when memory runs out"),
    Row("NPU_SHMEM_SYMMETRIC_SIZE", "Symmetric memory"),
    Row("RESUME_MODE_ENABLE", "A blocking copy only warns of some errors of its stream"),
    Row("TORCH_NPUGRAPH_GC", "A collection of garbage before each capture"),
    Row("NPU_ASD_UPPER_THRESH NPU_ASD_SIGMA_THRESH", "The older silent check's thresholds"),
    Row("CPU_AFFINITY_CONF", "Binds threads to cores"),
    Row(
        """
        ACL_OP_INIT_MODE ACL_OP_COMPILER_CACHE_MODE ACL_OP_COMPILER_CACHE_DIR GE_INIT_DISABLE
        COMBINED_ENABLE BMMV2_ENABLE TORCH_NPU_LEGACY_IMPL_LIST TORCH_NPU_LAZY_FUSION
        ACLNN_CACHE_LIMIT HOST_CACHE_CAPACITY ASCEND_ENHANCE_ENABLE
        """,
        "How kernels are chosen, compiled and cached",
    ),
    Row("ASCEND_GLOBAL_LOG_LEVEL", "CANN's log", "3", level(4)),
    Row(
        """
        TORCH_NPU_LOGS TORCH_NPU_LOGS_FILTER ACL_DUMP_DATA PERF_DUMP_CONFIG PERF_DUMP_PATH NSLB_CP
        NSLB_MAX_RECORD_NUM TORCH_HCCL_DEBUG_INFO_PIPE_FILE TORCH_NPU_SANITIZER
        ASCEND_OPP_DEBUG_PATH
        """,
        "Logs, dumps and the sanitizer",
    ),
    Row(
        """
        PROF_CONFIG_PATH KINETO_USE_DAEMON MSMONITOR_USE_DAEMON PROFILING_MODE
        PROFILER_SAMPLECONFIG GE_PROFILING_TO_STD_OUT
        """,
        "Profiling that is started from outside",
    ),
    Row("TORCH_HCCL_TRACE_CPP_STACK", "C++ frames in the flight recorder"),
    Row("TORCH_HCCL_WAIT_TIMEOUT_DUMP_MILSEC", "How long a dump may take", "60000", integer, _C10D),
    Row("TORCH_HCCL_HIGH_PRIORITY", "The priority of HCCL's streams", "0", boolean, _C10D),
    Row(
        """
        TORCH_NPU_USE_PARALLEL_TCPSTORE TORCH_NPU_ELASTIC_USE_AGENT_STORE
        ENABLE_TIERED_PARALLEL_TCPSTORE PROXY_AGENT_PID_USE_LOCAL_SOCKET_PATH
        """,
        "torch_npu's own store",
    ),
    Row("DDP_SET_LAST_BUCKET_CAP", "The order of DDP's buckets"),
    Row(
        """
        ANIR_ACC_CHECK_DURING_TUNE ANIR_DEBUG ANIR_DEBUG_DIR ANIR_FALLBACK_DUMP
        ANIR_FALLBACK_FOLD_EXPAND ANIR_FALLBACK_WARNING ANIR_MODE ANIR_ONLINE_ACC_COMP
        ANIR_RUNTIME_ERROR_DUMP ANIR_TORCH_MLIR_DUMP ANIR_TRACED_GRAPH_CACHE AOTI_LOG_LOADING
        AUTOTUNE AUTOTUNE_METHOD CATLASS_EPILOGUE_FUSION DISABLE_ACC_COMP DISABLE_MP_COMPILE
        ENABLE_INPLACE_BUFFERS ENABLE_PARALLEL_SCHEDULER ENABLE_PRINT_UB_BITS FASTAUTOTUNE
        FAST_RUN_WITH_MAX_TILING_NUM FLEX_ATTENTION_DQ_BEFORE_SCALE_MATERIALIZE
        FX_SUBGRAPH_DUMP_PATH INDUCTOR_ASCEND_AGGRESSIVE_AUTOTUNE INDUCTOR_ASCEND_AUTO_FALLBACK
        INDUCTOR_ASCEND_CHECK_ACCURACY INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL
        INDUCTOR_ASCEND_COSTMODEL_RATIO INDUCTOR_ASCEND_DEBUG INDUCTOR_ASCEND_DUMP_FX_GRAPH
        INDUCTOR_ASCEND_ENABLE_COSTMODEL INDUCTOR_ASCEND_FALLBACK_WARNING
        INDUCTOR_ASCEND_FX_GRAPH_CACHE INDUCTOR_ASCEND_LOG_LEVEL
        INDUCTOR_ASCEND_SYMBOLIC_GROUP_AUTOTUNE
        INDUCTOR_ASCEND_SYMBOLIC_GROUP_MAX_BENCHMARK_MEMORY_RATIO
        INDUCTOR_ASCEND_SYMBOLIC_GROUP_TEMPLATES INDUCTOR_DVM_ENABLE_MATMUL_FUSION
        INDUCTOR_INDIRECT_MEMORY_MODE INDUCTOR_NPU_BACKEND_GENERATE_TEST_RUNNER_CODE
        NPU_DEVICE_LIMIT NPU_INDUCTOR_DYNAMIC_FX_PASS NPU_INDUCTOR_FALLBACK_LIST
        PARALLEL_SCHEDULER_NODES_MIN SHUT_DOWN_FX_PASS_LIST TORCHINDUCTOR_CATLASS_ENABLED_OPS
        TORCHINDUCTOR_ENABLE_FAST_GELU TORCHINDUCTOR_ENABLE_FUSED_MATMUL_RELU
        TORCHINDUCTOR_ENABLE_GROUPED_MATMUL_FUSION TORCHINDUCTOR_ENABLE_MFUSION
        TORCHINDUCTOR_ENABLE_MULTI_SLICE_CONCAT TORCHINDUCTOR_ENABLE_WELFORD TORCHINDUCTOR_NDDMA
        TORCHINDUCTOR_NPU_BACKEND TORCHINDUCTOR_NPU_CATLASS_DIR TORCHINDUCTOR_NPU_FAST_LAUNCH
        TORCHINDUCTOR_PROFILE_WITH_DO_BENCH_USING_PROFILING TORCHINDUCTOR_USE_AKG
        TORCHNPU_PRECOMPILE_THREADS TRITON_FAST_PTR TRITON_REGISTER_TENSOR_MSPROF
        """,
        "torch_npu's backends for `torch.compile`",
    ),
)

OF_HCCL = (
    Row(
        "HCCL_DFS_CONFIG",
        "HCCL's own detection of faults and mismatches",
        parse=parsers.diagnosis_options,
        reader=_HCCL,
    ),
    Row(
        "HCCL_DETERMINISTIC",
        "A fixed order of sums, which they always have here",
        "false",
        one_of("true false strict", any_case=True),
        _HCCL,
    ),
    Row("HCCL_RDMA_TIMEOUT", "When a network card sends again", "20", digits(5, 20), _HCCL),
    Row("HCCL_RDMA_RETRY_CNT", "How often it does so", "7", digits(1, 7), _HCCL),
    Row("HCCL_RDMA_TC", "RDMA's traffic class", "132", digits(0, 252, step=4), _HCCL),
    Row("HCCL_RDMA_SL", "Its service level", "4", digits(0, 7), _HCCL),
    Row("HCCL_RDMA_QPS_PER_CONNECTION", "Its queue pairs", "1", digits(1, 32), _HCCL),
    Row("HCCL_MULTI_QP_THRESHOLD", "The least KiB for each", "512", digits(1, 8192), _HCCL),
    Row("HCCL_INTRA_PCIE_ENABLE", "PCIe within a server", "1", digits(0, 1), _HCCL),
    Row("HCCL_INTRA_ROCE_ENABLE", "RoCE in its place", "0", digits(0, 1), _HCCL),
    Row(
        "HCCL_INTER_HCCS_DISABLE",
        "RoCE within a super pod",
        "false",
        one_of("true false", any_case=True),
        _HCCL,
    ),
    Row("HCCL_LOGIC_SUPERPOD_ID", "Splits a super pod"),
    Row("HCCL_IF_IP", "The host's address", parse=parsers.address, reader=_HCCL),
    Row("HCCL_IF_BASE_PORT", "Its first port", "60000", digits(1024, 65520), _HCCL),
    Row("HCCL_SOCKET_FAMILY", "Its protocol", "AF_INET", one_of("AF_INET AF_INET6"), _HCCL),
    Row("HCCL_SOCKET_IFNAME", "Its interface"),
    Row("HCCL_WHITELIST_DISABLE", "0 admits only listed hosts", "1", digits(0, 1), _HCCL),
    Row("HCCL_WHITELIST_FILE", "That list"),
    Row("HCCL_DIAGNOSE_ENABLE HCCL_ENTRY_LOG_ENABLE", "HCCL's log", "0", digits(0, 1), _HCCL),
    Row("HCCL_DEBUG_CONFIG", "Its modules", parse=parsers.debug_modules, reader=_HCCL),
    Row("HCCL_USE_NEW_SELECTOR", "How an algorithm is chosen", "0", one_of("0 1"), _HCCL),
    Row(
        "HCCL_ALG_MULTIPLE_DIMENSION_SPLIT_RATIO",
        "How it splits the data between levels",
        parse=parsers.decimal,
        reader=_HCCL,
    ),
    Row(
        """
        HCOMM_DEBUG_CONFIG HCCL_RDMA_QP_PORT_CONFIG_PATH HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT
        HCCL_TUNER_PLUGIN HCOMM_TA_CTP_UB_TIMEOUT HCOMM_TA_RTP_UB_TIMEOUT HCOMM_TA_RTP_UBOE_TIMEOUT
        """,
        "Further logs and tuning, and the links of an Ascend 950",
    ),
)
