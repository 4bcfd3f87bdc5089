"""torch_npu's two path checks."""

import stat
from pathlib import Path

from npu_async.errors import ErrCode, dist_failure


def why_unreadable(path: Path) -> str | None:
    """Return why `checkFilePathReadable`, which says only yes or no, refuses a path, or None."""
    try:
        mode = path.lstat().st_mode
    except (OSError, ValueError):
        return "it does not exist"
    if stat.S_ISLNK(mode):
        return "it is a symbolic link"
    if not stat.S_ISREG(mode):
        return "it is not a regular file"
    return None if mode & stat.S_IRUSR else "its owner may not read it"


def is_file_exists(path: Path) -> bool:
    """Answer as `isFileExists`, which unlike the other check follows links but no relative path."""
    if not path.is_absolute():
        raise dist_failure("Path is not absolute.", ErrCode.UNAVAIL)
    return path.is_file()
