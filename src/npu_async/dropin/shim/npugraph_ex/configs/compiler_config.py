"""The compiler's options, none of which changes a result here."""

from typing import Any

from torchair import CompilerConfig

from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


def _process_kwargs_options(config: CompilerConfig, kwargs: dict[str, Any]) -> None:
    """Set the `options` that `torch.compile` was given."""
    vars(config).update(kwargs.get("options") or {})
