"""Which torch dtypes HCCL carries, and what it calls them. Keys are names such as "float32"."""

from dataclasses import dataclass

from npu_async.errors import ErrCode, dist_failure


@dataclass(frozen=True, slots=True)
class HcclType:
    """Describes one of HCCL's data types."""

    name: str  # after HCCL_DATA_TYPE_
    value: int
    itemsize: int
    serial: str  # in error messages
    reducible: bool = False

    @property
    def is_float(self) -> bool:
        return "FP" in self.name


_UINT8 = HcclType("UINT8", 7, 1, "at::kByte/at::kBool")
HCCL_TYPES = {
    "int8": HcclType("INT8", 0, 1, "at::kChar", reducible=True),
    "int16": HcclType("INT16", 1, 2, "at::kShort", reducible=True),
    "int32": HcclType("INT32", 2, 4, "at::kInt", reducible=True),
    "float16": HcclType("FP16", 3, 2, "at::kHalf", reducible=True),
    "float32": HcclType("FP32", 4, 4, "at::kFloat", reducible=True),
    "int64": HcclType("INT64", 5, 8, "at::kLong", reducible=True),
    "uint64": HcclType("UINT64", 6, 8, "at::ScalarType::UInt64"),
    "uint8": _UINT8,
    "bool": _UINT8,
    "uint16": HcclType("UINT16", 8, 2, "at::ScalarType::UInt16"),
    "uint32": HcclType("UINT32", 9, 4, "at::ScalarType::UInt32"),
    "float64": HcclType("FP64", 10, 8, "at::kDouble"),
    "bfloat16": HcclType("BFP16", 11, 2, "at::kBFloat16", reducible=True),
    "float8_e4m3fn": HcclType("FP8E4M3", 15, 1, "at::ScalarType::Float8_e4m3fn"),
    "float8_e5m2": HcclType("FP8E5M2", 16, 1, "at::ScalarType::Float8_e5m2"),
}
_SCALAR_TYPE_NAMES = {
    "int8": "Char",
    "uint8": "Byte",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "float32": "Float",
    "float64": "Double",
    "bfloat16": "BFloat16",
}


def hccl_type(dtype: str) -> HcclType:
    """Return HCCL's type for a dtype, or raise as torch_npu does if it has none."""
    if dtype not in HCCL_TYPES:
        raise dist_failure("Unsupported data type for HCCL process group", ErrCode.NOT_SUPPORT)
    return HCCL_TYPES[dtype]


def scalar_type_name(dtype: str) -> str:
    """Return c10's name for a dtype, as the flight recorder writes it."""
    return _SCALAR_TYPE_NAMES.get(dtype) or dtype.capitalize().replace("Uint", "UInt")
