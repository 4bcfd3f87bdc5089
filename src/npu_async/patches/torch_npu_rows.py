"""The rows for what torch_npu changes in the way that torch's own functions behave."""

from npu_async.patches.row import How, Patch, members

TORCH_NPU_ROWS = (
    Patch(
        How.ADD,
        members("torch.nn:Module", "npu cast_weight"),
        "Gives weights the internal formats that the options ask for. `npu` takes only a number.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.nn:Module.to",
        "Makes those casts too, and gives a memory format only to tensors of 4 dimensions.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch:__getattr__",
        "Gives torch a function for each of torch_npu's operators, which raises, as on hardware.",
    ),
    Patch(
        How.ADD,
        """
        torch.nn:DropoutWithByteMask torch.nn.functional:dropout_with_byte_mask
        torch.distributed._shard.sharded_tensor.api:ShardedTensor.npu
        """,
        "Says that it is not emulated.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch:from_dlpack torch.utils.dlpack:from_dlpack",
        "Takes an NPU tensor, and no `device` or `copy`.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.optim.optimizer:_get_foreach_kernels_supported_devices",
        "Starts the runtime at an optimizer's step, and has a 310P step one tensor at a time.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.utils.deterministic:_Deterministic.fill_uninitialized_memory",
        "Notes that new NPU tensors are not filled here, as they would be on hardware.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        members(
            "torch._higher_order_ops.flex_attention",
            "flex_attention.py_impl flex_attention_backward.py_impl",
        ),
        "Lets flex attention run under autocast.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        """
        torch._dynamo.device_interface:register_interface_for_device
        torch._inductor.config:_config.update
        """,
        "Tells `torch.compile` of the device, and of torch_npu's options, such as `npu_backend`.",
        in_torch_npu=True,
        also_changes="torch._dynamo.device_interface:device_interfaces",
    ),
    Patch(
        How.ADD,
        "torch.compiler:npugraph_mark_step_begin",
        "Does nothing, since compiled graphs run op by op.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler",
        "Gives FSDP torch_npu's scaler. torch's would turn itself off, as there is no CUDA.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        members(
            "torch.distributed.distributed_c10d",
            "_new_process_group_helper _add_ephemeral_timeout_for_all_pgs",
        ),
        "Treats HCCL as torch treats NCCL: in a group with no named backend, and when timeouts "
        "are extended.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        """
        torch.distributed:register_rendezvous_handler
        torch.distributed:Backend.default_device_backend_map.update
        """,
        "Serves `parallel://` with torch's own store, and keeps `hccl` the NPU's default backend.",
        in_torch_npu=True,
        also_changes="torch.distributed:Backend.LCCL",
    ),
)
