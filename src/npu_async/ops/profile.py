"""Reads the table of kernels that Ascend's profiler writes, `kernel_details.csv`."""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from npu_async.errors import InputError

_MOST_MIB = 512
_MOST_LINES_ABOVE_THE_HEADER = 20
_LONGEST_HEADER = 1 << 16
_SEPARATORS = ",;\t"  # A spreadsheet may have saved it with another than the comma.
_TYPE, _DURATION = "Type", "Duration(us)"
_OF_TENSORS = ("Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types")
_FORMATS = "Input Formats"
_SHAPE = re.compile(r"(\d{1,15}(,\d{1,15}){0,7})?", re.ASCII)


class ProfiledTensor(NamedTuple):
    shape: tuple[int, ...]  # empty for a number, and for an argument that was left out
    dtype: str  # CANN's name, such as BF16


class ProfiledKernel(NamedTuple):
    """A kind of kernel with one set of shapes."""

    type: str
    inputs: tuple[ProfiledTensor, ...]
    outputs: tuple[ProfiledTensor, ...]
    has_tiled_inputs: bool  # Their shapes are then not those that the program sees.


def read_profile(path: Path) -> dict[ProfiledKernel, list[float]]:
    """Return the microseconds that each kernel took, each time that it ran."""
    try:
        if not path.is_file():
            what = "is not a file" if path.exists() else "does not exist"
            raise InputError(f"it {what}; give the kernel_details.csv in ASCEND_PROFILER_OUTPUT")
        if path.stat().st_size > _MOST_MIB << 20:
            raise InputError(f"it has over {_MOST_MIB} MiB; a profile of one step is enough")
        # All that is read is ASCII, whatever else a spreadsheet has put into the file.
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return _kernels_in(file)
    except (InputError, csv.Error) as error:
        raise InputError(f"cannot read the profile {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}") from None


def _kernels_in(file: TextIO) -> dict[ProfiledKernel, list[float]]:
    by_cells: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)
    first_lines: dict[tuple[str, ...], int] = {}
    for line, row in _rows_in(file):
        cells = tuple(row.get(_plain(name), "") for name in (_TYPE, _FORMATS, *_OF_TENSORS))
        first_lines.setdefault(cells, line)
        if (duration := row[_plain(_DURATION)]) != "N/A":
            by_cells[cells].append(_microseconds(duration, line))
    kernels: defaultdict[ProfiledKernel, list[float]] = defaultdict(list)
    for cells, durations in by_cells.items():
        kind, formats, input_shapes, input_dtypes, output_shapes, output_dtypes = cells
        inputs = _tensors(input_shapes, input_dtypes, first_lines[cells])
        outputs = _tensors(output_shapes, output_dtypes, first_lines[cells])
        kernels[ProfiledKernel(kind, inputs, outputs, "FRACTAL" in formats)] += durations
    return kernels


def _plain(column: str) -> str:
    return "".join(column.lower().split())


def _rows_in(file: TextIO) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row that is not empty, with the number of its line."""
    header_line, columns, separator = _header_in(file)
    if missing := [name for name in _OF_TENSORS if _plain(name) not in columns]:
        advice = "record it with profiler_level=ProfilerLevel.Level1"
        raise InputError(f"it has no column {missing[0]!r}; {advice}")
    needed = 1 + max(columns.index(_plain(name)) for name in (_TYPE, _DURATION, *_OF_TENSORS))
    reader = csv.reader(file, delimiter=separator)
    for cells in reader:
        line, cells = header_line + reader.line_num, [cell.strip() for cell in cells]
        if not any(cells) or list(map(_plain, cells)) == columns:
            continue
        if len(cells) < needed or any(cells[len(columns) :]):
            raise InputError(f"line {line} has {len(cells)} cells, and the header {len(columns)}")
        yield line, dict(zip(columns, cells, strict=False))


def _header_in(file: TextIO) -> tuple[int, list[str], str]:
    """Read up to the header. Return its line's number, its columns and what separates them."""
    for line in range(1, _MOST_LINES_ABOVE_THE_HEADER + 2):
        text = file.readline(_LONGEST_HEADER)
        if "\0" in text:
            raise InputError("it is not text in UTF-8; save it as CSV in that encoding")
        for separator in _SEPARATORS:
            columns = [_plain(cell) for cell in next(csv.reader([text], delimiter=separator), [])]
            if _plain(_TYPE) in columns and _plain(_DURATION) in columns:
                return line, columns, separator
    raise InputError(f"it has no columns {_TYPE!r} and {_DURATION!r}, as kernel_details.csv does")


def _microseconds(text: str, line: int) -> float:
    try:
        duration = float(text)
    except ValueError:
        duration = math.nan
    if not 0 <= duration < math.inf:
        raise InputError(f"line {line} has the duration {text[:40]!r}, and not one like 1892.92")
    return duration


def _tensors(shapes: str, dtypes: str, line: int) -> tuple[ProfiledTensor, ...]:
    """Return the tensors of two cells. There are none if the profiler did not know their shapes."""
    shapes = shapes.strip('"').replace(" ", "")
    if shapes == "N/A" or "-" in shapes:
        return ()
    tensors = []
    for shape, dtype in itertools.zip_longest(shapes.split(";"), dtypes.split(";"), fillvalue=""):
        if not _SHAPE.fullmatch(shape):
            raise InputError(f"line {line} has the shape {shape[:40]!r}, and not one like 4096,128")
        sizes = tuple(int(size) for size in shape.split(",") if size)
        tensors.append(ProfiledTensor(sizes, dtype.strip().removeprefix("DT_")))
    return tuple(tensors)
