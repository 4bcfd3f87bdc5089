"""Options of the operator compiler. They are kept and checked; values do not depend on them."""

from types import SimpleNamespace

from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["config", "conv", "is_jit_compile_false", "matmul", "set_compile_mode", "set_option"]
_OPTIONS = """
    ACL_PRECISION_MODE ACL_OP_SELECT_IMPL_MODE ACL_OPTYPELIST_FOR_IMPLMODE ACL_OP_DEBUG_LEVEL
    ACL_DEBUG_DIR ACL_OP_COMPILER_CACHE_MODE ACL_OP_COMPILER_CACHE_DIR ACL_AICORE_NUM
    ACL_OP_DEBUG_OPTION NPU_FUZZY_COMPILE_BLACKLIST NPU_FUZZY_COMPILE_ENABLE MM_BMM_ND_ENABLE
    ALLOW_INTERNAL_FORMAT ALLOW_MATMUL_HF32 ALLOW_CONV_HF32 CUBE_MATH_TYPE FORCE_ACLNN_OP_LIST
    jitCompile deliverswitch autotune autotunegraphdumppath mdldumpswitch mdldumpconfigpath
""".split()
_options: dict[str, str] = {}


class _Config:
    def __setattr__(self, name: str, value: object) -> None:
        """As upstream's, it can only be written."""
        if name != "allow_internal_format":
            raise NotEmulatedError(f"torch.npu.config.{name} = {value!r}")
        set_option({"ALLOW_INTERNAL_FORMAT": "enable" if value else "disable"})


config = _Config()
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=True)


def set_option(option: dict[str, object]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict.{pta_error(ErrCode.TYPE)}")
    for key, value in option.items():
        if key not in _OPTIONS:
            raise RuntimeError(f"invalid npu option name:{key}{pta_error(ErrCode.PARAM)}")
        _options[key] = str(value)
        if key == "ALLOW_INTERNAL_FORMAT":
            storages.allow_internal_format(value == "enable")


def set_compile_mode(jit_compile: bool = False) -> None:
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false() -> bool:
    return _options.get("jitCompile") != "enable"
