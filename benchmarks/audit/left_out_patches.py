"""What torch_npu changes and the table of patches does not, and why. docs/patches.md shows it."""

from typing import NamedTuple

from npu_async.patches.row import members


class LeftOut(NamedTuple):
    """Targets are written as in the table of patches, and `*` stands for any text."""

    targets: str
    reason: str


_C10D = "torch.distributed.distributed_c10d"

LEFT_OUT = (
    LeftOut(
        f"torch.distributed:batch_isend_irecv {_C10D}:batch_isend_irecv "
        f"torch.distributed:gather_object {_C10D}:gather_object",
        "torch's own make the same calls of the emulated backend.",
    ),
    LeftOut(
        "torch._C._distributed_c10d:_verify_params_across_processes",
        "DDP has taken torch's own by then, on hardware too.",
    ),
    LeftOut(
        f"{_C10D}:rendezvous torch.distributed.launcher.api:_get_addr_and_port",
        "They choose torch_npu's store for large jobs, which holds the same keys. Its launcher is "
        "not emulated, and says so.",
    ),
    LeftOut(
        f"{_C10D}:_world.* torch.multiprocessing.reductions:shared_cache "
        "torch._dynamo.device_interface:caching_worker_*",
        "torch_npu's copies of torch's functions keep these records, as torch's own do here.",
    ),
    LeftOut(
        "torch.distributed.fsdp._fully_shard.*:* "
        "torch.distributed.tensor.experimental._context_parallel.*:* "
        "torch.distributed.tensor:DTensor._op_dispatcher._allow_implicit_replication",
        "Only torch_npu's own `fully_shard` and context parallelism need these. Neither is "
        "emulated, and each says so.",
    ),
    LeftOut(
        "torch:load torch:<name> torch.nn:functional torch:nn torch.multiprocessing.reductions:"
        "reduce_event torch.distributed.checkpoint.filesystem:_OverlappingCpuLoader.__init__ "
        "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers "
        "torch.nn.parameter:UninitializedTensorMixin._allowed_methods "
        + members("torch", "cuda cuda.amp cuda.random")
        + members("torch.npu.memory", "_record_memory_history _snapshot"),
        "A row above has the same effect through another target.",
    ),
    LeftOut(
        members("torch", "to_dlpack __all__ utils.to_dlpack utils.from_dlpack")
        + "torch.utils.dlpack:to_dlpack",
        "torch's own export takes an NPU tensor here, and `torch.utils` has neither name.",
    ),
    LeftOut(
        "torch.nn.modules.rnn:LSTM.forward",
        "It only suits the layout of a kernel for packed sequences. Release 2.13.0 has dropped it.",
    ),
    LeftOut(
        members("torch.nn.functional", "layer_norm embedding")
        + members("torch", "matmul Tensor.matmul nn.Module.__call__"),
        "Only the silent check and performance dumps patch these, to watch values and not to "
        "change them. The emulated check reads gradients at each step.",
    ),
    LeftOut(
        members("torch.utils.data", "DataLoader.__iter__ dataloader._*DataLoaderIter.__next__")
        + "torch.serialization:save "
        + members("torch.optim:Optimizer", "_patch_step_function _hook_for_profile"),
        "They mark ranges and steps for CANN's profiler, and change no result.",
    ),
    LeftOut(
        members("torch.profiler", "ProfilerAction ProfilerActivity.CPU ProfilerActivity.CUDA")
        + "torch_npu.profiler:_KinetoProfile.export_memory_timeline",
        "The emulated profiler has torch's actions, and records on the host whichever activities "
        "and device it is given.",
    ),
    LeftOut(
        members("torch.profiler.profiler:_KinetoProfile", "add_metadata add_metadata_json"),
        "They only replace characters that would spoil the file of torch's own trace.",
    ),
    LeftOut(
        members("os", "getenv environ.get")
        + members("torch._logging", "set_logs _internal.LOG_ENV_VAR")
        + "warnings:showwarning sys:stdout.write sys:stdout.flush",
        "They change only what torch_npu logs and prints.",
    ),
    LeftOut(
        "torch._inductor.*:* torch._prims.rng_prims:* torch._decomp.decompositions:_max_unpoolnd "
        "torch._dynamo.utils:has_triton torch.utils._config_module:ConfigModule.get_config_copy "
        + members("torch:_TorchCompileInductorWrapper", "__init__ apply_options")
        + members("torch._dynamo", "optimize eval_frame._TorchDynamoContext.*"),
        "They set up the generation of code, and here a compiled graph runs op by op.",
    ),
    LeftOut(
        "torch._dynamo.variables.*:* torch._dynamo.trace_rules:*",
        "They let Dynamo trace streams, events and torch_npu's own classes into a graph. Here such "
        "a call ends the graph, which `fullgraph=True` refuses.",
    ),
    LeftOut(
        members("torch", "_sparse_coo_tensor_unsafe _sparse_csr_tensor_unsafe")
        + "torch:_cudnn_init_dropout_state torch.cuda:list_gpu_processes",
        "`transfer_to_npu` rewrites their devices, but torch lacks the first two, and the others "
        "need CUDA's libraries.",
    ),
    LeftOut(
        "accelerate.test_utils.scripts.*:*",
        "`transfer_to_npu` hides its pretended CUDA from these, which only test Accelerate itself.",
    ),
    LeftOut(
        "os:environ sys:modules torch.utils:cpp_extension "
        "torch.nn.attention.flex_attention:_npu_device_patched",
        "torch_npu keeps its own settings, modules and marks there.",
    ),
)
