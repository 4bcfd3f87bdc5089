"""Compiles the native backend into a per-user cache."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
import zlib
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from npu_async import compat
from npu_async.errors import InputError, say

MODULE = "npu_async_native"
_CACHE = "NPU_ASYNC_CACHE"
_CHECKSUM = "crc32"
_SOURCES = Path(__file__).with_name("csrc")
# Headers take most of the time, so the files are compiled as two units, side by side.
_BINDINGS = ("backend.cpp", "module.cpp")
_PROGRESS_SECONDS = 15
_PYBIND11_ABI = re.compile(rb"__pybind11_internals_(v\w+)__")


def library_path() -> Path:
    """Return where the build for this source, torch and Python is, or will be."""
    digest = hashlib.sha256(f"{torch.version.git_version} {sys.version}".encode())
    for source in (*sorted(_SOURCES.iterdir()), Path(__file__)):
        digest.update(source.read_bytes())
    key = f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{platform.machine()}"
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get(_CACHE) or Path(cache, "npu_async"))
    return root.absolute() / f"{key}-{digest.hexdigest()[:12]}" / f"{MODULE}.so"


def build() -> Path:
    """Return the library, after building it if no one has or the cached one is damaged."""
    compat.check_torch()
    library = library_path()
    os.environ[_CACHE] = str(library.parents[1])  # children find it, even with another HOME
    if _is_intact(library):
        return library
    compiler = _compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(library.with_name("lock"))  # the system frees it if its holder is killed
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say("waiting for another process to build the native backend")
            lock.acquire()
        try:
            if not _is_intact(library):
                _build(compiler, library)
        finally:
            lock.release()
    except OSError as error:
        raise InputError(
            f"cannot build the native backend in {library.parent}: {error.strerror}; "
            "set NPU_ASYNC_CACHE to a folder that you can write to"
        ) from None
    return library


def _is_intact(library: Path) -> bool:
    """Return whether the library is as it was built. Loading one that is cut short gives SIGBUS."""
    try:
        return library.with_name(_CHECKSUM).read_bytes() == _checksum(library)
    except OSError:
        return False


def _checksum(library: Path) -> bytes:
    """Return the library's CRC.

    That is enough against accidents, and quick enough for every process of a job to check.
    """
    return b"%08x\n" % zlib.crc32(library.read_bytes())


def _compiler() -> list[str]:
    """Return the command of a C++ compiler, or raise if that or Python's headers are missing."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    found = [command for command in candidates if shutil.which(command[0])]
    if not found:
        missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
        raise InputError(
            f"running torch_npu programs needs a C++20 compiler, and {missing}. Install g++ "
            "(apt install g++, or dnf install gcc-c++). The async API needs no compiler."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise InputError(
            "running torch_npu programs needs Python's headers. Install them "
            "(apt install python3-dev, or dnf install python3-devel)."
        )
    return found[0]


def _build(compiler: list[str], library: Path) -> None:
    """Compile and link the library, and put it in its place with its checksum."""
    if library.exists():
        say(f"{library} is damaged")
    say(f"building the native backend for torch {torch.__version__}; once, in a minute or two")
    began = time.monotonic()
    for abandoned in library.parent.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Each build has its own folder, since the compilers of a killed one may still be writing.
    work = library.with_name(f"work-{os.getpid()}")
    work.mkdir()
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-w", "-pipe", f"-I{_SOURCES}"]
    flags += ["-DNDEBUG"]  # as torch's own build has it; some of its classes differ without it
    headers = (home / "lib/libc10.so").resolve().parents[1] / "include"  # conda's are elsewhere
    flags += [f"-I{headers}", f"-I{headers / 'torch/csrc/api/include'}"]
    flags += [f"-I{sysconfig.get_path('include')}", *compat.pybind11_flags()]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    kernels = [path.name for path in sorted(_SOURCES.glob("*.cpp")) if path.name not in _BINDINGS]
    commands = []
    for unit, names, level in (("kernels", kernels, "-O2"), ("bindings", _BINDINGS, "-O1")):
        (work / f"{unit}.cpp").write_text("".join(f'#include "{name}"\n' for name in names))
        commands.append([*compiler, *flags, level, "-c", f"{unit}.cpp", "-o", f"{unit}.o"])
    link = [*compiler, "-shared", "kernels.o", "bindings.o", "-o", library.name]
    link += [f"-L{home / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    try:
        _run_together(commands, work)
        _run_together([link], work)
        _check_pybind11(work / library.name, home / "lib/libtorch_python.so")
        library.with_name(_CHECKSUM).write_bytes(_checksum(work / library.name))
        (work / library.name).replace(library)  # so no one ever sees half a library
    finally:
        shutil.rmtree(work, ignore_errors=True)
    say(f"built it in {time.monotonic() - began:.0f} s")


def _check_pybind11(built: Path, of_torch: Path) -> None:
    """Raise unless the library has torch's pybind11 ABI, as it would abort on being loaded."""
    ours, theirs = (_PYBIND11_ABI.findall(path.read_bytes())[0] for path in (built, of_torch))
    if ours != theirs:
        raise InputError(
            f"torch was built with pybind11's ABI {theirs.decode()}, but the headers beside it "
            f"give {ours.decode()}. With conda, v11 comes from pybind11=3.0, and v5 from pybind11=2"
        )


def _run_together(commands: list[list[str]], work: Path) -> None:
    """Run the commands side by side in the folder, and raise if one fails."""
    running = []
    try:
        for number, command in enumerate(commands):
            output = work / f"output{number}"
            with output.open("wb") as file:
                env = {**os.environ, "TMPDIR": str(work)}
                process = subprocess.Popen(command, cwd=work, env=env, stdout=file, stderr=file)
            running.append((process, output))
        for process, output in running:
            if _wait_aloud(process) != 0:
                kept = output.replace(work.with_name("errors.txt"))
                raise InputError(
                    f"{commands[0][0]} could not build the native backend for torch "
                    f"{torch.__version__}. It needs C++20 (g++ 11 or newer), and is tested with "
                    f"torch {compat.OLDEST_TORCH} to {compat.NEWEST_TESTED_TORCH}; see {kept}"
                )
    finally:
        for process, _ in running:
            process.kill()
            process.wait()


def _wait_aloud(process: subprocess.Popen[bytes]) -> int:
    """Return the process's exit status, and say now and then that it is still running."""
    while True:
        try:
            return process.wait(_PROGRESS_SECONDS)
        except subprocess.TimeoutExpired:
            say("still compiling")
