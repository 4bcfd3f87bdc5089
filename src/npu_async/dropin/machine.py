"""The files and variables that a machine with CANN and torch_npu installed has."""

import hashlib
import importlib.metadata
import os
import platform
import shlex
import sys
from pathlib import Path

from filelock import FileLock

CANN_VERSION = "9.0.0"
DRIVER_VERSION = "25.5.0"
_PACKAGES = "packages"
_REFUSED = "refused"  # the folder of the commands that stand in for remote shells
_REMOTE_SHELLS = ("ssh", "scp", "pdsh")


def torch_npu_version() -> str:
    return f"{importlib.metadata.version('torch').partition('+')[0]}+npu.async"


def _files() -> dict[str, str]:
    """Return the text of each file, by its path within the machine's folder."""
    version = torch_npu_version()
    refuse = f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -m npu_async.dropin.remote_shell"
    return {
        **{f"{_REFUSED}/{command}": f"{refuse} {command}\n" for command in _REMOTE_SHELLS},
        f"cann/{platform.machine()}-linux/ascend_toolkit_install.info": (
            f"package_name=Ascend-cann-toolkit\nversion={CANN_VERSION}\narch={platform.machine()}\n"
        ),
        "cann/version.cfg": f"toolkit_running_version=[{CANN_VERSION}:{CANN_VERSION}]\n",
        "cann/opp/version.info": f"Version={CANN_VERSION}\n",
        "atb/version.info": f"Version={CANN_VERSION}\n",
        "bin/npu-smi": (
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m npu_async.dropin.npu_smi "$@"\n'
        ),
        f"{_PACKAGES}/torch_npu-{version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n"
            "Summary: npu_async's stand-in for torch_npu\n"
        ),
    }


def set_up_machine(cache: Path, has_remote_shells: bool = True) -> Path:
    """Write the files, and set the variables for children. Return a folder for Python's path."""
    files = _files()
    root = cache / f"machine-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}"
    if not root.exists():
        with FileLock(cache / "lock"):
            if not root.exists():
                _write(files, root)
    cann = str(root / "cann")
    os.environ.update(
        ASCEND_HOME_PATH=cann,
        ASCEND_TOOLKIT_HOME=cann,
        ASCEND_AICPU_PATH=cann,
        ASCEND_OPP_PATH=f"{cann}/opp",
        ATB_HOME_PATH=str(root / "atb"),
        PATH=os.pathsep.join([str(root / "bin"), *os.get_exec_path()]),
    )
    if not has_remote_shells:
        os.environ["PATH"] = os.pathsep.join([str(root / _REFUSED), *os.get_exec_path()])
    return root / _PACKAGES


def _write(files: dict[str, str], root: Path) -> None:
    """Write the files so that their folder appears whole or not at all."""
    partial = root.with_suffix(".partial")
    for name, text in files.items():
        path = partial / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    partial.rename(root)
