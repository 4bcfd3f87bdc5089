"""Error codes and texts: torch_npu's, which programs match on, and the emulator's own."""

import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, Literal


class InputError(ValueError):
    """A setting, fault spec, scenario or log is unusable. The message names place and cause."""


class StuckError(Exception):
    """Nothing can happen any more. The message says who waits for what."""


class RankDeadError(Exception):
    """A rank's process is gone: killed, torn down by its watchdog, or ended by an exception.

    Not a RuntimeError, so that recovery code does not take it for a device fault.
    """


class RunError(Exception):
    """Some ranks did not return. `results` holds each rank's return value or exception."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class NotEmulatedError(NotImplementedError, AttributeError):
    """Real torch_npu may have this, but the emulator does not. `hasattr` gives False."""

    def __init__(self, what: str, may_be_a_typo: bool = False) -> None:
        """`may_be_a_typo` is for a name that torch_npu is not known to have either."""
        super().__init__(what)
        self.gap = None if may_be_a_typo else what

    def __str__(self) -> str:
        return f"{self.args[0]} is not emulated by npu_async"


def gap_behind(error: BaseException | None) -> str | None:
    """Return what the emulator lacks, if an exception, or one that led to it, is about that."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, NotEmulatedError) and error.gap is not None:
            return loggable(error.gap.partition("\n")[0])
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def printable(text: str) -> str:
    """Replace control characters, so that text from a program or a log cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def say(text: str) -> None:
    """Print a message of the emulator's own to stderr."""
    print(f"npu-async: {printable(text)}", file=sys.stderr, flush=True)


class Module(IntEnum):
    """The part of torch_npu that an error comes from: the first two digits of its code."""

    PTA = 0
    OPS = 1
    DIST = 2
    GRAPH = 3
    PROF = 4
    UNKNOWN = 99


class ErrCode(Enum):
    """The kind of a torch_npu error: the last three digits of its code, and its text."""

    SUCCESS = (0, "success")
    PARAM = (1, "invalid parameter")
    TYPE = (2, "invalid type")
    VALUE = (3, "invalid value")
    PTR = (4, "invalid pointer")
    INTERNAL = (5, "internal error")
    MEMORY = (6, "memory error")
    NOT_SUPPORT = (7, "feature not supported")
    NOT_FOUND = (8, "resource not found")
    UNAVAIL = (9, "resource unavailable")
    SYSCALL = (10, "system call failed")
    TIMEOUT = (11, "timeout error")
    PERMISSION = (12, "permission error")
    ACL = (100, "call acl api failed")
    HCCL = (200, "call hccl api failed")
    GE = (300, "call ge api failed")
    EXCEPT = (999, "applicaiton exception")  # upstream's spelling

    def __init__(self, code: int, msg: str) -> None:
        self.code = code
        self.msg = msg


class HcclResult(IntEnum):
    """The HCCL return codes that the emulator produces."""

    SUCCESS = 0
    PARA = 1
    PTR = 2
    MEMORY = 3
    INTERNAL = 4
    NOT_SUPPORT = 5
    UNAVAIL = 7
    TIMEOUT = 9
    REMOTE = 21
    SUSPENDING = 22


def error_suffix(module: Module, code: ErrCode, device: int = -1, rank: int = -1) -> str:
    """Return the line that torch_npu appends to an error, with its time, process and code."""
    return (
        f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} "
        f"(PID:{os.getpid()}, Device:{device}, RankID:{rank}) "
        f"ERR{module.value:02d}{code.code:03d} {module.name} {code.msg}"
    )


_TIME_AND_PID = re.compile(r"(?<=\[ERROR\] )[\d:-]{19} \(PID:\d+, ")
_MAX_TEXT = 20_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def loggable(text: str) -> str:
    """Shorten a program's text and escape its surrogates, which UTF-8 cannot hold."""
    if len(text) > _MAX_TEXT:
        half = _MAX_TEXT // 2
        text = f"{text[:half]} [{len(text) - _MAX_TEXT:,} characters left out] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def message_of(error: BaseException) -> str:
    """Return an exception's text for the log, even if its `__str__` raises."""
    try:
        return loggable(str(error))
    except Exception:
        return "<exception str() failed>"  # as Python's own traceback has it


def repeatable_text(error: BaseException) -> str:
    """Return an exception's type and text, less what differs between two identical runs."""
    return f"{type(error).__name__}: {repeatable_message(error)}"


def repeatable_message(error: BaseException) -> str:
    """Return an exception's text alone, less what differs between two identical runs."""
    return _ADDRESS.sub("", _TIME_AND_PID.sub("(", message_of(error)))


# Why a call failed, where a reader of the log needs to know.
Reason = Literal[
    "bad-address",
    "connect-timeout",
    "root-info-timeout",
    "out-of-memory",
    "device-sync-timeout",
    "stream-sync-timeout",
    "port-in-use",
    "same-device",
    "unsafe-data",
]
_REASON_ATTRIBUTE = "_npu_async_reason"


def reason_of(error: BaseException) -> Reason | None:
    """Return the reason of the `Failure` that this exception was made from, if it had one."""
    reason: Reason | None = vars(error).get(_REASON_ATTRIBUTE)
    return reason


class Failure(Exception):
    """An error on its way out of the core; the host adds the suffix and gives it its real type."""

    def __init__(
        self,
        text: str,
        code: ErrCode | None = None,
        module: Module = Module.PTA,
        *,
        tail: str = "",
        kind: type[Exception] = RuntimeError,
        cause: Any = None,
        reason: Reason | None = None,
    ) -> None:
        super().__init__(text)
        self.text = text
        self.headline = text.partition("\n")[0]  # for a warning that has room for one line
        self.code = code
        self.module = module
        self.tail = tail
        self.kind = kind
        self.cause = cause  # the logged event that led to it
        self.reason = reason
        self.absent: tuple[int, ...] = ()  # the ranks that it waited for in vain
        self.memory: Any = None  # who held the device's, if it ran out
        self.holder: int | None = None  # the rank that has the port, or another's device

    def as_raised(self, device: int, rank: int, compact: bool) -> Exception:
        """Return the exception that the program sees. A `compact` one has no suffix."""
        suffix = ""
        if self.code is not None and not compact:
            suffix = error_suffix(self.module, self.code, device, rank)
        error = self.kind(self.text + suffix + self.tail)
        if self.reason is not None:
            setattr(error, _REASON_ATTRIBUTE, self.reason)
        return error


def dist_failure(text: str, code: ErrCode) -> Failure:
    """Return a failure with a code of torch_npu's distributed module."""
    return Failure(text, code, Module.DIST)


@dataclass(frozen=True, slots=True)
class DriverCode:
    """A CANN error code. torch_npu gives some a tag, which is what recovery code looks for."""

    number: int
    reason: str
    tag: str = ""


UCE = DriverCode(507053, "device mem error", "UCE ERROR")
ECC = DriverCode(507054, "hbm Multi-bit ECC error", "HBM MULTI BIT ECC ERROR")
SUSPECT_MEM = DriverCode(507055, "suspect device mem error", "SUSPECT MEM ERROR")
LINK = DriverCode(507056, "link error", "HCCS LINK ERROR")
SUSPECT_REMOTE = DriverCode(507057, "suspect remote error", "SUSPECT REMOTE ERROR")
RETRY_FAILED = DriverCode(507904, "hccl op retry failed", "HCCL OP RETRY FAILED")
FORCE_STOP = DriverCode(107022, "device task abort", "FORCE STOP")
AICORE = DriverCode(507015, "The aicore execution is abnormal.")
VECTOR_CORE = DriverCode(507035, "The vector core execution is abnormal.")
OP_TIMEOUT = DriverCode(507014, "The aicore execution times out.")
SYNC_TIMEOUT = DriverCode(507046, "The stream's tasks were not completed in the specified timeout.")
EVENT_TIMEOUT = DriverCode(107020, "")
PEER_TIMEOUT = DriverCode(507048, "The execution of the internal task times out.")
TIMEOUTS = (EVENT_TIMEOUT.number, PEER_TIMEOUT.number, OP_TIMEOUT.number)
TAGGED = tuple(
    code.number for code in (UCE, ECC, SUSPECT_MEM, LINK, SUSPECT_REMOTE, RETRY_FAILED, FORCE_STOP)
)
INVALID_DEVICE = 107001
BAD_ADDRESS_TEXT = "The DDR address of the MTE instruction is out of range"


def force_stop_failure(cause: Any) -> Failure:
    """Return the failure of a call on a device that `stop_device` has stopped."""
    return Failure(f"{FORCE_STOP.tag}.", ErrCode.ACL, cause=cause)


def invalid_device_failure() -> Failure:
    return Failure(
        "SetDevice:torch_npu/csrc/core/npu/NPUFunctions.cpp:0 "
        f"NPU function error: aclrtSetDevice(device), error code is {INVALID_DEVICE}",
        ErrCode.ACL,
        tail="\n[Error]: Invalid device ID.\n        Check whether the device ID is valid.",
    )


def host_tensor_failure() -> Failure:
    """Return the failure of a call that needs a device tensor and was given a host one."""
    return Failure(
        "Expected all tensors to be on the same device. Expected NPU tensor, "
        "please check whether the input tensor device is correct.",
        ErrCode.TYPE,
        Module.OPS,
    )


def hccl_call_text(call: str, result: HcclResult) -> str:
    """Return how torch_npu begins its error for an HCCL function that has failed."""
    return (
        f"{call}:torch_npu/csrc/distributed/ProcessGroupHCCL.cpp:0 "
        f"HCCL function error: {call}, error code is {result.value} "
    )
