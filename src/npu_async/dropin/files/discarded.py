"""What a job did to its private files, as the tracer reports it at the end."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_FOLDERS_NAMED = 3


@dataclass(frozen=True)
class Discarded:
    """Holds the paths of the changes that never reached the disk."""

    written: list[Path]  # the job's own files that were still there
    changed: list[Path]  # the real ones that it had written, removed or renamed
    too_large: list[Path]  # real ones that it could not change, for the limit on its space

    @classmethod
    def read(cls, report: Path) -> "Discarded":
        """Read three lists. Each path ends in a NUL, and a further one ends its list."""
        lists: list[list[Path]] = [[]]
        for name in report.read_bytes().split(b"\0")[:-1]:
            if not name:
                lists.append([])
            elif b"/__pycache__/" not in name:  # No one misses Python's own cache.
                lists[-1].append(Path(os.fsdecode(name)))
        return cls(*[*lists, [], []][:3])  # A full disk may have cut the report short.

    def line(self) -> str | None:
        """Say in one line what was discarded, if anything was."""
        parts = []
        if self.written:
            parts.append(f"the {_files(len(self.written))} that the job wrote")
        if self.changed:
            parts.append(f"its changes to {_files(len(self.changed))} of yours")
        if not parts:
            return None
        return f"by shapes no file is kept: discarded {' and '.join(parts)}, in {self._folders()}"

    def _folders(self) -> str:
        """Name the real folders that would have changed most."""
        counts = Counter(map(_real_folder_above, {*self.written, *self.changed}))
        topmost = Counter[Path]()
        for folder, count in counts.items():
            # A stray file in a folder such as /tmp is not to hide the checkpoints far below it.
            while folder.parent in counts and folder.parent != folder:
                folder = folder.parent
            topmost[folder] += count
        ordered = sorted(topmost, key=lambda folder: (-topmost[folder], folder))
        named = ", ".join(map(str, ordered[:_FOLDERS_NAMED]))
        return named if len(ordered) <= _FOLDERS_NAMED else f"{named} and elsewhere"


def _real_folder_above(path: Path) -> Path:
    return next(folder for folder in path.parents if os.path.isdir(folder))


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"
