"""The compiler's insides, which programs wrap to keep the code that it generates."""

from typing import NoReturn

from npu_async.errors import NotEmulatedError
from torch_npu._not_emulated import stand_ins

__getattr__ = stand_ins(__name__)


class _NpuFxCompiler:
    def _get_compiled_gm(self, graph: object, example_inputs: object) -> NoReturn:
        """Refuse a direct call. The backend makes none, since it generates no code to keep."""
        raise NotEmulatedError("npugraph_ex's generated code")
