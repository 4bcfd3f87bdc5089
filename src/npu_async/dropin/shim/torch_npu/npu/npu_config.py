"""Options of the operator compiler. They are kept and checked; values do not depend on them."""

from types import SimpleNamespace

from npu_async.dropin.native import rules
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from npu_async.errors import NotEmulatedError
from torch_npu._not_emulated import stand_ins
from torch_npu.utils._error_code import ErrCode, pta_error

__getattr__ = stand_ins(__name__)

__all__ = [
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_option",
    "use_compatible_impl",
]
_OPTIONS = """
    ACL_PRECISION_MODE ACL_OP_SELECT_IMPL_MODE ACL_OPTYPELIST_FOR_IMPLMODE ACL_OP_DEBUG_LEVEL
    ACL_DEBUG_DIR ACL_OP_COMPILER_CACHE_MODE ACL_OP_COMPILER_CACHE_DIR ACL_AICORE_NUM
    ACL_OP_DEBUG_OPTION NPU_FUZZY_COMPILE_BLACKLIST NPU_FUZZY_COMPILE_ENABLE MM_BMM_ND_ENABLE
    ALLOW_INTERNAL_FORMAT ALLOW_MATMUL_HF32 ALLOW_CONV_HF32 CUBE_MATH_TYPE FORCE_ACLNN_OP_LIST
    jitCompile deliverswitch autotune autotunegraphdumppath mdldumpswitch mdldumpconfigpath
""".split()
_VALUES = {
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_AICORE_NUM": list(map(str, range(1, 33))),
    "ACL_OP_DEBUG_LEVEL": list("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
}
_options: dict[str, str] = {}


class _Config:
    """Takes `allow_internal_format`. Like upstream's, it can only be written."""

    def __setattr__(self, name: str, value: object) -> None:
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
        if key in _VALUES and str(value) not in _VALUES[key]:
            text = f"value of {key} should be in {_VALUES[key]} but got {value}"
            raise ValueError(text + pta_error(ErrCode.PARAM))
        _options[key] = str(value)
        if key == "ALLOW_INTERNAL_FORMAT":
            storages.allow_internal_format(value == "enable")


def set_compile_mode(jit_compile: bool = False) -> None:
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false() -> bool:
    return _options.get("jitCompile") != "enable"


def use_compatible_impl(is_enable: bool) -> None:
    state.lazy_call(lambda: rules.set_gelu_is_tanh(not is_enable))


def are_compatible_impl_enabled() -> bool:
    state.lazy_init()
    return not rules.this_process.gelu_is_tanh
