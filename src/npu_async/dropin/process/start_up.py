"""Checks the variables as torch_npu does, each at the moment when it first needs it."""

import json
import os
import warnings
from pathlib import Path

from npu_async.device.allocator_config import read_config
from npu_async.dropin.native import rules
from npu_async.dropin.notes import note
from npu_async.errors import ErrCode, Failure
from npu_async.settings.variables.reading import notes_on, read_variables
from npu_async.settings.variables.row import Reader

_ALLOCATOR = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ACL_CONFIG = ("TORCH_ACL_INIT_CONFIG_PATH",)


def check_at_import() -> None:
    _check_read_by(Reader.IMPORT)


def check_for_group() -> None:
    """Raise for a variable that a new process group refuses."""
    _check_read_by(Reader.C10D, Reader.GROUP)


def check_variables() -> None:
    """Raise for a variable that torch_npu refuses, and note those that have no effect here."""
    _check_read_by(Reader.DEVICE)
    for names, check in ((_ALLOCATOR, read_config), (_ACL_CONFIG, _check_acl_config)):
        try:
            check(*map(os.environ.get, names))
        except Failure as failure:
            name = next(filter(os.environ.__contains__, names))
            note(f"{name}={os.environ[name][:200]} is refused: {failure.text}")
            raise rules.to_exception(failure) from None
    if os.environ.get("ACL_OP_INIT_MODE", "0") not in ("0", "1", "2"):
        warnings.warn("Get env ACL_OP_INIT_MODE not in [0, 1, 2], so it is 0.", stacklevel=2)
    rules.keeps_inf_and_nan()  # It raises for a mode that has to be forced.
    for text in notes_on(os.environ):
        note(text)


def _check_read_by(*readers: Reader) -> None:
    """Raise what one of these readers raises for a bad value."""
    if bad := read_variables(os.environ).refused_by(*readers):
        code = None if bad.reader is Reader.C10D else ErrCode.VALUE
        kind = ValueError if bad.reader is Reader.IMPORT else RuntimeError
        raise rules.to_exception(Failure(bad.text, code, kind=kind))


def check_private_files() -> None:
    """Raise if the tracer does not see this process, which could then save stand-ins for good."""
    if "TracerPid:\t0\n" in Path("/proc/self/status").read_text():
        raise RuntimeError(
            "npu_async: this process was not started from within the run by shapes, so it would "
            "write to your real files. Start its launcher or daemon under `npu-async run` too"
        )


def _check_acl_config(path: str | None) -> None:
    """Raise unless the file of ACL's settings, if there is one, makes device 0 the default."""
    if not path:
        return
    try:
        config = json.loads(Path(path).read_bytes())
    except OSError:
        raise Failure(f"The path of the user acl json is invalid: {path}", ErrCode.PARAM) from None
    except (ValueError, RecursionError):
        raise Failure(f"Failed to parse user acl json: {path}", ErrCode.PARAM) from None
    match config:
        case {"defaultDevice": {"default_device": "0"}}:
            return
        case {"defaultDevice": {"default_device": _}}:
            raise Failure('The user acl json requires a default_device of "0"', ErrCode.PARAM)
    raise Failure("The user acl json lacks 'defaultDevice'", ErrCode.PARAM)
