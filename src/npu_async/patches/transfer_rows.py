"""The rows of the table for `transfer_to_npu`, which redirects a CUDA program to the NPU."""

from npu_async.patches.row import How, Patch, members

TAKING_A_DEVICE = Patch(
    How.REPLACE,
    members(
        "torch",
        """
        _empty_affine_quantized _empty_per_channel_affine_quantized _pin_memory arange as_tensor
        bartlett_window blackman_window empty empty_like empty_quantized empty_strided eye
        from_file frombuffer full full_like get_autocast_dtype get_device_module hamming_window
        hann_window kaiser_window linspace load logspace normal ones ones_like rand rand_like
        randint randint_like randn randn_like randperm range scalar_tensor set_autocast_dtype
        set_default_device sparse_compressed_tensor sparse_coo_tensor sparse_csr_tensor tensor
        tril_indices triu_indices zeros zeros_like
        """,
    )
    + members(
        "torch:Tensor",
        "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory",
    )
    + members(
        "torch.cuda",
        """
        can_device_access_peer current_stream default_stream get_device_capability get_device_name
        get_device_properties get_rng_state max_memory_allocated max_memory_reserved mem_get_info
        memory_allocated memory_reserved memory_stats memory_summary reset_max_memory_allocated
        reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction
        set_rng_state synchronize utilization caching_allocator_alloc device.__init__
        """,
    )
    + members("torch.cuda.random", "get_rng_state set_rng_state")
    + """
    torch:UntypedStorage.__new__ torch:autocast.__init__ torch.amp:custom_bwd torch.amp:custom_fwd
    torch.autograd.profiler_util:Kernel.__new__ torch.distributed:ProcessGroup._get_backend
    torch.distributed.device_mesh:init_device_mesh torch.distributed.device_mesh:DeviceMesh.__init__
    torch.distributed.fsdp:FullyShardedDataParallel.__init__
    torch.fft:fftfreq torch.fft:rfftfreq
    torch.nn.parallel:DistributedDataParallel.__init__ torch.utils._device:DeviceContext.__init__
    torch.utils.cpp_extension:include_paths
    """,
    "Rewrites `cuda` in each text among the arguments, and a number after `device=` or its kin as "
    "a text.",
    in_torch_npu=True,
)
PIPELINE_STAGES = Patch(
    How.REPLACE,
    "torch.distributed.pipelining.stage:build_stage "
    "torch.distributed.pipelining:PipelineStage.__init__",
    "Does the same, if the program has imported them before.",
    in_torch_npu=True,
)
TAKING_A_NUMBER = Patch(
    How.REPLACE,
    "torch:Tensor.to torch.nn:Module.to torch.nn:Module.to_empty",
    "Does the same, and takes a bare number for an NPU.",
    in_torch_npu=True,
)
EXEMPT_FUNCTIONS = Patch(
    How.REPLACE,
    """
    accelerate.commands.config.default:write_basic_config accelerate.commands.env:env_command
    accelerate.launchers:notebook_launcher accelerate.state:PartialState._prepare_backend
    accelerate.utils.bnb:get_quantized_model_device_map accelerate.utils.bnb:load_and_quantize_model
    accelerate.utils.environment:override_numa_affinity accelerate.utils.imports:is_cuda_available
    accelerate.utils.megatron_lm:initialize accelerate.utils.modeling:get_max_memory
    peft.utils.other:infer_device transformers.trainer:Trainer._load_rng_state
    transformers.trainer:Trainer._save_rng_state
    transformers.trainer_utils:TrainerMemoryTracker.start
    transformers.training_args:TrainingArguments.__post_init__
    trl.import_utils:is_bitsandbytes_available trl.trainer.utils:get_kbit_device_map
    """
    + members(
        "transformers.utils.import_utils",
        """
        is_bitsandbytes_available is_causal_conv1d_available is_flash_attn_2_available
        is_mamba_ssm_available is_torch_bf16_gpu_available is_torch_cuda_available
        is_torch_tf32_available
        """,
    ),
    "Leaves CUDA unavailable during the call, since a pretended CUDA would hide its NPU code.",
    in_torch_npu=True,
    only_in="some releases of each library",
)

TRANSFER_ROWS = (
    Patch(
        How.ADD,
        "torch.cuda:* torch.cuda.amp:* torch.cuda.amp.autocast_mode:* torch.cuda.random:*",
        "Gives each public name of `torch.npu`, and of its submodules, to CUDA's module.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch:Tensor.cuda torch:Tensor.is_cuda torch:TypedStorage.is_cuda torch.nn:Module.cuda "
        + members("torch.cuda.memory", "_record_memory_history _snapshot _dump_snapshot")
        + members("torch.profiler", "profile schedule tensorboard_trace_handler")
        + members("torch", "get_autocast_gpu_dtype set_autocast_gpu_dtype")
        + "torch.distributed:is_nccl_available torch._utils:_get_available_device_type "
        + "torch.distributed.checkpoint.filesystem:_get_available_device_type",
        "Stands for its counterpart on the NPU.",
        in_torch_npu=True,
    ),
    Patch(
        How.ADD,
        """
        torch.distributed:ProcessGroupNCCL torch.distributed.distributed_c10d:ProcessGroupNCCL
        torch._C:_host_emptyCache
        """,
        "Stands for its counterpart on the NPU, also in a build of torch that lacks it.",
        in_torch_npu=True,
    ),
    TAKING_A_DEVICE,
    PIPELINE_STAGES,
    TAKING_A_NUMBER,
    Patch(
        How.REPLACE,
        "torch:Generator torch:Event",
        "Rewrites a CUDA device in a subclass, since a native class's methods cannot be replaced.",
        in_torch_npu=True,
        also_changes="torch:Generator.__new__ torch:Event.__new__",
    ),
    Patch(
        How.REPLACE,
        "torch:is_autocast_enabled torch:set_autocast_enabled",
        "Means the NPU if no device is named.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        """
        torch.distributed:init_process_group torch.distributed.distributed_c10d:_new_group_with_tag
        """,
        "Rewrites `nccl` as `hccl`.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        "torch.distributed:Backend.default_device_backend_map.pop",
        "Leaves CUDA with no default backend.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.jit:script torch.jit:script_method torch.utils._triton:has_triton",
        "Turns TorchScript and Triton off.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        "sys:modules.setdefault",
        "Makes `import triton` fail unless it is Ascend's, since it would start CUDA's driver.",
    ),
    Patch(
        How.CALL,
        "warnings:filterwarnings",
        "Shows every warning once, whatever the program has asked for before.",
        in_torch_npu=True,
        also_changes="warnings:filters",
    ),
    EXEMPT_FUNCTIONS,
)
