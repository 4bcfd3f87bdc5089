"""Follows damage where it leaves torch: into files, and into bytes that may come back.

Past NumPy or pickle no mark can be carried. There the damaged bytes themselves are remembered, and
looked for in the files that the process writes and in what it uploads. A tensor whose values are
unknown has no such bytes. Its marks travel in its pickle, and nothing follows it past NumPy.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor
from torch._ops import OpOverload

from npu_async.checks.damage import file_writes, ways
from npu_async.checks.damage.flow import DamageFlow, Site
from npu_async.checks.damage.marks import has_bytes, memory_of, span_of
from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.damage.moves import Arguments
from npu_async.checks.damage.op_rules import tensors_within
from npu_async.checks.damage.ranges import NOTHING, Ranges
from npu_async.errors import loggable
from npu_async.events.checks import Damaged, Hop, Way
from npu_async.events.source import calling_line
from npu_async.ops.calls import tensors_of
from npu_async.ops.table import row_of

_SHORTEST_SAMPLE = 32
_LONGEST_SAMPLE = 1 << 16
_CHUNK = 1 << 24
_MAX_SAMPLES = 1024
_VARIED = 8  # different bytes, without which sound data could have the same by chance


class _Sample(NamedTuple):
    """Describes the damage that a remembered pattern of bytes comes from."""

    way: Way
    nbytes: int  # of the damage that it is the start of
    source: str


class Exits:
    """Knows where one process's damage has left torch. Any thread may call it."""

    def __init__(self, flow: DamageFlow) -> None:
        self._unfollowed: dict[str, None] = {}  # the source lines where damage has left
        self._flow = flow
        self._samples: dict[bytes, _Sample] = {}
        self._in_files: dict[str, Damaged] = {}
        self._reported: set[str] = set()
        self._written: dict[str, tuple[int, int] | None] = {}  # as each was when last searched
        flow.on_first_mark.append(lambda: file_writes.listen(self._note_writing))

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    def before_op(
        self, op: OpOverload, arguments: Arguments, site: Site
    ) -> Callable[[object], None] | None:
        """Do as `DamageFlow.before_op`, and note damage that leaves by the op, or returns."""
        name = op.overloadpacket.__name__
        if op.namespace == "c10d":
            self._note_gloo(name, arguments)
            return None
        if self._samples and (copied := row_of(name).copies) is not None:
            for source in tensors_of(arguments[copied]):
                self._recognise(source)
        return self._flow.before_op(op, arguments, site)

    def note_saved(
        self, tensors: Iterable[tuple[str | None, Tensor]], file: str, source: str | None
    ) -> None:
        """Note that these tensors have been written to a file."""
        found = ((name, self._flow.way_to(tensor)) for name, tensor in tensors)
        if damaged := [(name, way) for name, way in found if way]:
            name, way = min(damaged, key=lambda pair: len(pair[1]))
            self._note_file(file, name, way, len(damaged) - 1, source)

    def note_leaving(self, tensors: Iterable[Tensor], how: str, source: str) -> None:
        """Note that the program has got these tensors' bytes, with no tensor around them."""
        with self._flow.paused():
            for tensor in tensors:
                if way := self._flow.way_to(tensor):
                    self._unfollowed[source] = None
                    hop = Hop(way[-1].rank, how, is_on_host=True, is_a_move=True)
                    self._remember(tensor, ways.continued(way, hop), source)

    def note_exposed(self, tensor: Tensor) -> None:
        """Note that the program can now write over a tensor with no op.

        Only known values show such a write, so any other tensor loses its marks and its stamp.
        """
        with self._flow.paused():
            self._flow.stamps.note_written([tensor])
            self._flow.fresh.note_exposed([tensor])
            if self._flow.marks.find(tensor) and not self._flow.contents.is_known(tensor):
                self._flow.put(tensor, NOTHING, (), is_exposed=False)

    def note_token(self, token: bytes, way: Way, source: str) -> None:
        """Look for these bytes in files from now on, as they stand for damage that has none."""
        self._add_sample(token, _Sample(way, 0, source))

    def _recognise(self, tensor: Tensor) -> None:
        """Mark a tensor that is about to be copied, if it holds damage that had left."""
        if not has_bytes(tensor) or not tensor.is_contiguous():
            return
        with self._flow.paused():
            if self._flow.marks.find(tensor) or not self._flow.contents.is_known(tensor):
                return
            start, end = span_of(tensor)
            memory, samples = memory_of(tensor)[start:end], dict(self._samples)
            for first in range(0, len(memory), _CHUNK):
                data = memory[first : first + _CHUNK + _LONGEST_SAMPLE].tobytes()
                for pattern in tuple(samples):
                    if (place := data.find(pattern)) >= 0:
                        self._mark_returned(tensor, first + place, samples.pop(pattern))

    def _mark_returned(self, tensor: Tensor, place: int, sample: _Sample) -> None:
        """Mark the damage that begins at this byte of the tensor."""
        found = Ranges.between(place, min(place + sample.nbytes, tensor.nbytes))
        elements = found.as_elements(0, tensor.itemsize) | self._flow.marks.read(tensor)
        self._flow.put(tensor, elements, sample.way, is_exposed=True)

    def take_news(self, now: int) -> DamageLeft | None:
        """Return where damage has gone since the last call, or None if nowhere."""
        with self._flow.paused():
            for path in tuple(self._written):
                if self._samples and path not in self._in_files:
                    with contextlib.suppress(OSError):  # it is gone
                        self._search(path)
            paths = [path for path in self._in_files if path not in self._reported]
            lines = [line for line in self._unfollowed if line not in self._reported]
            self._reported.update(paths, lines)
        files = [replace(self._in_files[path], t_ns=now) for path in paths]
        return DamageLeft(files, lines) if files or lines else None

    def _note_file(
        self, path: str, tensor: str | None, way: Way, others: int, source: str | None
    ) -> None:
        """Note the first damage that has reached a file."""
        name = tensor and loggable(tensor)
        found = Damaged(way[-1].rank, 0, name, way, others, loggable(path), source)
        self._in_files.setdefault(path, found)

    def _note_gloo(self, name: str, arguments: Arguments) -> None:
        """Note that the tensors of a gloo call leave torch.

        gloo writes later and with no op. A sum stays damaged, and a receive overwrites.
        """
        tensors = tensors_within(list(arguments.values()))
        self.note_leaving(tensors, name, calling_line() or name)
        written = _written_by_gloo(name, arguments)
        if name.startswith(("allreduce", "reduce_")):
            self._flow.stamps.note_written(written)
            self._flow.fresh.note_exposed(written)
            for marked in filter(None, map(self._flow.marks.find, tensors)):
                marked.last_seen = None
        else:
            for tensor in written:
                self.note_exposed(tensor)

    def _remember(self, tensor: Tensor, way: Way, source: str) -> None:
        """Keep the start of a tensor's damaged bytes, unless sound data could have the same."""
        if not self._flow.contents.is_known(tensor):
            return
        marked, (start, end) = self._flow.marks.find(tensor), span_of(tensor)
        assert marked is not None
        edges = (marked.bytes & Ranges.between(start, end)).edges
        first = max(start, min(int(edges[0]), end - _SHORTEST_SAMPLE))
        last = min(end, max(int(edges[-1]), first + _SHORTEST_SAMPLE))
        pattern = memory_of(tensor)[first : min(last, first + _LONGEST_SAMPLE)].tobytes()
        is_varied = len(set(pattern)) >= _VARIED
        if is_varied or (len(pattern) >= _SHORTEST_SAMPLE and _has_nan(tensor, first, last)):
            self._add_sample(pattern, _Sample(way, last - first, source))

    def _add_sample(self, pattern: bytes, sample: _Sample) -> None:
        self._samples[pattern] = sample
        if len(self._samples) > _MAX_SAMPLES:
            del self._samples[next(iter(self._samples))]

    def _search(self, path: str) -> None:
        """Look for the remembered bytes in a file, if it has changed since the last search."""
        status = os.stat(path)
        version = status.st_size, status.st_mtime_ns
        if version == self._written[path] or not os.path.isfile(path):
            return
        self._written[path] = version
        data = b""
        for chunk in _chunks_of(path):
            data = data[-_LONGEST_SAMPLE:] + chunk
            for pattern, sample in self._samples.items():
                if pattern in data:
                    self._note_file(path, None, sample.way, 0, sample.source)
                    return

    def _note_writing(self, path: str) -> None:
        self._written.setdefault(path, None)


def _written_by_gloo(name: str, arguments: Arguments) -> list[Tensor]:
    """Return the tensors that one of c10d's ops may write, which its schema does not say.

    The root of a broadcast counts too, since the op's group is not passed on to Python.
    """
    return [] if name == "send" else tensors_within(next(iter(arguments.values())))


def _has_nan(tensor: Tensor, first: int, last: int) -> bool:
    """Return whether the start of these bytes of the tensor's storage has a NaN."""
    count = -(-min(last - first, _LONGEST_SAMPLE) // tensor.itemsize)
    elements = tensor.data.as_strided((count,), (1,), first // tensor.itemsize)
    return tensor.is_floating_point() and bool(elements.isnan().any())


def _chunks_of(path: str) -> Iterator[bytes]:
    """Yield a file's bytes without its holes, of which a save by shapes mostly consists."""
    with open(path, "rb", buffering=0) as file:
        place = 0
        while True:
            try:
                place = file.seek(place, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # There is no more data.
                    return
                raise
            length = min(_CHUNK, file.seek(place, os.SEEK_HOLE) - place)
            yield os.pread(file.fileno(), length, place)
            place += length
