"""The rows for what torch_npu changes in the way that torch's own functions behave."""

from npu_async.patches.row import How, Patch

TORCH_NPU_ROWS = (
    Patch(
        How.REPLACE,
        "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler",
        "Gives FSDP torch_npu's scaler. torch's would turn itself off, as there is no CUDA.",
        in_torch_npu=True,
    ),
)
