"""A file in memory that one process makes, and that the others of its machine map."""

import ctypes
import os
import weakref

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.shared_memory import new_file, opened_file


class Mapping:
    """Keeps the file mapped for as long as it exists. Pages that no one writes take no memory."""

    def __init__(self, nbytes: int, file: wire.OpenFile | None) -> None:
        """Map that file, or else a new one. Raise `Failure` if the file's process has ended."""
        if file is None:
            token, descriptor = new_file("npu_async_meetings")
            weakref.finalize(self, os.close, descriptor).atexit = False
            os.ftruncate(descriptor, nbytes)
            file = wire.OpenFile(token, os.getpid(), descriptor)
            self._storage = native.map_bytes(descriptor, 0, nbytes)
        else:
            with opened_file(file.token, file.pid, file.descriptor) as descriptor:
                self._storage = native.map_bytes(descriptor, 0, nbytes)
        self.file = file
        self.address = self._storage.data_ptr()
        self.bytes = memoryview((ctypes.c_ubyte * nbytes).from_address(self.address)).cast("B")
