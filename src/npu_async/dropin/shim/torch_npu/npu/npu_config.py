"""Options of the operator compiler. They are kept and checked, and most change no value."""

import enum
import os
import warnings

from npu_async.dropin.native import rules
from npu_async.dropin.notes import note
from npu_async.dropin.process.state import state
from npu_async.dropin.process.storages import storages
from torch_npu._not_emulated import stand_ins
from torch_npu.npu._core_limits import *  # noqa: F403
from torch_npu.npu.utils import synchronize
from torch_npu.utils._error_code import ErrCode, pta_error

__getattr__ = stand_ins(__name__)

__all__ = [
    "CubeMathType",
    "are_compatible_impl_enabled",
    "config",
    "conv",
    "finalize_dump",
    "get_mm_bmm_format_nd",
    "init_dump",
    "is_jit_compile_false",
    "matmul",
    "set_aoe",
    "set_compile_mode",
    "set_dump",
    "set_mm_bmm_format_nd",
    "set_option",
    "use_compatible_impl",
]
_OPTIONS = """
    ACL_PRECISION_MODE ACL_OP_SELECT_IMPL_MODE ACL_OPTYPELIST_FOR_IMPLMODE ACL_OP_DEBUG_LEVEL
    ACL_DEBUG_DIR ACL_OP_COMPILER_CACHE_MODE ACL_OP_COMPILER_CACHE_DIR ACL_AICORE_NUM
    ACL_OP_DEBUG_OPTION NPU_FUZZY_COMPILE_BLACKLIST MM_BMM_ND_ENABLE ALLOW_INTERNAL_FORMAT
    ALLOW_MATMUL_HF32 ALLOW_CONV_HF32 CUBE_MATH_TYPE FORCE_ACLNN_OP_LIST OP_HOOK_ENABLE
    STRONG_CONSISTENCY TORCH_NPU_USE_COMPATIBLE_IMPL jitCompile jitCompileInit bmmv2_enable autotune
    autotunegraphdumppath mdldumpswitch mdldumpconfigpath
""".split()
_VALUES = {
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_AICORE_NUM": list(map(str, range(1, 33))),
    "ACL_OP_DEBUG_LEVEL": list("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
}
_DEPRECATED = ("ACL_OP_SELECT_IMPL_MODE", "ACL_OPTYPELIST_FOR_IMPLMODE")
_NOT_WRITTEN = {"mdldumpswitch": "dumps of operators", "autotune": "graphs for the tuner"}
_options: dict[str, str] = {}
_MM_BMM_ND_ENABLE = True


class _CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _npuConfig:
    """Takes `allow_internal_format`. As upstream, it can only be written, and drops the rest."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_internal_format":
            _switch("ALLOW_INTERNAL_FORMAT", value)


class _allowHF32Matmul:
    """Takes `allow_hf32` and `cube_math_type`. Any other name is None, and stays so."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_hf32":
            _switch("ALLOW_MATMUL_HF32", _checked_switch(value))
        elif name == "cube_math_type":
            if not isinstance(value, _CubeMathType):
                raise TypeError(f"value should be one of Enum CubeMathType, but got {type(value)}")
            set_option({"CUBE_MATH_TYPE": value.value})

    def __getattr__(self, name: str) -> object:
        if name == "cube_math_type" and (number := _options.get("CUBE_MATH_TYPE")):
            return _CubeMathType(int(number))
        return _options.get("ALLOW_MATMUL_HF32") == "enable" if name == "allow_hf32" else None


class _allowHF32Conv:
    """Takes `allow_hf32`, which is on at first. Any other name is None, and stays so."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_hf32":
            _switch("ALLOW_CONV_HF32", _checked_switch(value))

    def __getattr__(self, name: str) -> bool | None:
        is_allowed = _options.get("ALLOW_CONV_HF32", "enable") == "enable"
        return is_allowed if name == "allow_hf32" else None


CubeMathType = _CubeMathType
config, matmul, conv = _npuConfig(), _allowHF32Matmul(), _allowHF32Conv()


def _checked_switch(value: object) -> bool:
    if not isinstance(value, bool):
        text = f"allow_hf32 must be a bool, but got {type(value).__name__}"
        raise TypeError(text + pta_error(ErrCode.TYPE))
    return value


def _switch(option: str, is_on: object) -> None:
    set_option({option: "enable" if is_on else "disable"})


def set_option(option: dict[str, object]) -> None:
    """Check every value, and only then set the options."""
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict.{pta_error(ErrCode.PARAM)}")
    for key, value in option.items():
        if key in _VALUES and str(value) not in _VALUES[key]:
            text = f"value of {key} should be in {_VALUES[key]} but got {value}"
            raise ValueError(text + pta_error(ErrCode.PARAM))
        if key in _DEPRECATED:
            warnings.warn(f"{key} will be deprecated in a future version.", stacklevel=2)
    for key, value in option.items():
        _set(key, str(value))


def _set(key: str, value: str) -> None:
    if key not in _OPTIONS:
        raise RuntimeError(f"invalid npu option name:{key}")
    _options[key] = value
    if key == "ALLOW_INTERNAL_FORMAT":
        storages.allow_internal_format(value == "enable")
    elif key == "MM_BMM_ND_ENABLE" and value in ("enable", "disable"):
        set_mm_bmm_format_nd(value == "enable")
    elif key == "TORCH_NPU_USE_COMPATIBLE_IMPL":
        use_compatible_impl(value == "1")
    elif key in _NOT_WRITTEN and value == "enable":
        note(f"CANN's {_NOT_WRITTEN[key]} are not emulated, so none is written")


def set_compile_mode(jit_compile: bool = False) -> None:
    if state.is_initialized():
        synchronize()
    if jit_compile:
        note("with jit_compile=True hardware runs other kernels, whose limits are not emulated")
    _switch("jitCompile", jit_compile)


def is_jit_compile_false() -> bool:
    return _options.get("jitCompile") != "enable"


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    """Say whether a `Linear` that moves to a device keeps its weight's format, or gets NZ."""
    global _MM_BMM_ND_ENABLE
    _MM_BMM_ND_ENABLE = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _MM_BMM_ND_ENABLE


def set_aoe(dump_path: str) -> None:
    os.makedirs(dump_path, exist_ok=True)
    set_option({"autotune": "enable", "autotunegraphdumppath": dump_path})


def init_dump() -> None:
    _switch("mdldumpswitch", True)


def set_dump(cfg_file: str) -> None:
    if not os.path.exists(cfg_file):
        text = f"cfg_file {cfg_file} path does not exists."
        raise AssertionError(text + pta_error(ErrCode.NOT_FOUND))
    set_option({"mdldumpconfigpath": os.path.realpath(cfg_file)})


def finalize_dump() -> None:
    _switch("mdldumpswitch", False)


def use_compatible_impl(is_enable: bool) -> None:
    state.lazy_call(lambda: rules.set_gelu_is_tanh(not is_enable))


def are_compatible_impl_enabled() -> bool:
    state.lazy_init()
    return not rules.this_process.gelu_is_tanh
