"""Functions of other libraries for which `transfer_to_npu` leaves CUDA unavailable.

They have NPU code of their own, which a pretended CUDA would hide. The list is torch_npu's.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

_EXEMPT = {
    "accelerate.commands.config.default": "write_basic_config",
    "accelerate.commands.env": "env_command",
    "accelerate.launchers": "notebook_launcher",
    "accelerate.state": "PartialState._prepare_backend",
    "accelerate.utils.bnb": "get_quantized_model_device_map load_and_quantize_model",
    "accelerate.utils.environment": "override_numa_affinity",
    "accelerate.utils.imports": "is_cuda_available",
    "accelerate.utils.megatron_lm": "initialize",
    "accelerate.utils.modeling": "get_max_memory",
    "peft.utils.other": "infer_device",
    "transformers.trainer": "Trainer._load_rng_state Trainer._save_rng_state",
    "transformers.trainer_utils": "TrainerMemoryTracker.start",
    "transformers.training_args": "TrainingArguments.__post_init__",
    "transformers.utils.import_utils": """
        is_bitsandbytes_available is_causal_conv1d_available is_flash_attn_2_available
        is_mamba_ssm_available is_torch_bf16_gpu_available is_torch_cuda_available
        is_torch_tf32_available
    """,
    "trl.import_utils": "is_bitsandbytes_available",
    "trl.trainer.utils": "get_kbit_device_map",
}


def exempt_libraries(cuda_is_available: Callable[[], bool]) -> None:
    def without_pretence(function: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        cuda = vars(torch.cuda)
        pretence, cuda["is_available"] = cuda["is_available"], cuda_is_available
        try:
            return function(*args, **kwargs)
        finally:
            cuda["is_available"] = pretence

    def wrap(names: str, module: Any) -> None:
        for name in names.split():
            with contextlib.suppress(AttributeError):  # not every version has each
                wrapt.wrap_function_wrapper(module, name, without_pretence)

    for module, names in _EXEMPT.items():
        wrapt.register_post_import_hook(functools.partial(wrap, names), module)
