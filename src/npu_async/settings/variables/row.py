"""What the table of variables says about each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

# It returns a text's value, or raises ValueError with words for the values that would do.
Parser = Callable[[str], Any]


class Use(Enum):
    """What the emulator does with a variable. Each value is a heading in the docs."""

    CORE = "In scripts and the async API"
    SCRIPTS = "In scripts only"
    NONE = "With no effect here"
    OTHERS = "Left to the machine, the launcher or another library"


class Reader(Enum):
    """Who reads a variable, which decides when and in what words a bad value is refused."""

    EMULATOR = auto()  # before the run
    IMPORT = auto()  # torch_npu, as it is imported
    DEVICE = auto()  # torch_npu, at the first use of a device
    GROUP = auto()  # torch_npu, as a process group is made
    C10D = auto()  # torch's own functions, at the same time
    HCCL = auto()  # as a communicator is created


@dataclass(frozen=True, slots=True)
class Row:
    """Describes one variable, or several that are alike."""

    names: str  # separated by white space
    effect: str
    default: str | None = None
    parse: Parser = str
    reader: Reader = Reader.DEVICE
    yields_to: str = ""  # While that variable is set, this one is not read.
