"""Gives a warning the line of the program's own call."""

import os
import sys
import warnings
from traceback import walk_stack

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DISPATCHER = os.path.join("torch", "_ops.py")


def warn_the_program(text: str) -> None:
    """Warn at the innermost frame outside the emulator, however deep the rule that warns is."""
    level = 1
    for frame, _ in walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE) and not path.endswith(_DISPATCHER):
            break
        level += 1
    warnings.warn(text, stacklevel=level)
