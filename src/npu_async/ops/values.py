"""What is known of a storage's values in a job that runs by shapes."""

import enum


class Values(enum.IntEnum):
    """A storage's state. A later member knows less, and C++ has the same numbers."""

    KNOWN = 0
    STAND_IN = 1  # it has real bytes, which were made up or derived from such
    ABSENT = 2  # it has only address space, which reads as zeros
