"""What a row of the table of patches says."""

import enum
from typing import NamedTuple


class When(enum.Enum):
    """The time from which a patch is in place. Each value is a heading of docs/patches.md."""

    NODE_START = "In every process of a job"
    TORCH_NPU_IMPORT = "From the import of torch_npu"
    FIRST_USE = "From a script's first use of a device or feature"
    TRANSFER = "From the import of transfer_to_npu"
    FORKED_RANK = "In a script that `--nproc` has started"
    SWEEP = "While `explore` learns what a script imports"
    RACE_CHECK = "With `--check-races`"
    SHAPES_ONLY = "With `--shapes-only`"
    FOLDED = "By shapes, with several nodes"
    ASYNC_API = "With the async API"
    DAMAGE = "Only with a fault that damages memory or kills"


class How(enum.Enum):
    """What is done to a target, and so which function of this package does it."""

    REPLACE = "replaced"  # by `wrap` or `assign`; the target has to exist
    ADD = "added"  # by `assign`; only the target's owner has to exist
    CALL = "called"  # by `call`; the target registers a hook, or changes a registry
    SET = "set"  # by its own code, since it is a setting of the process and not a name
    REBIND = "rebound"  # by `dropin/clock/shift.c`, in the offset tables of loaded objects


class Patch(NamedTuple):
    """One change, to one target or to several alike.

    A target is written `module:name` or `module:Class.name`. A last part of `*` stands for any
    name that is added to that owner.
    """

    how: How
    targets: str  # separated by white space
    reason: str
    in_torch_npu: bool = False  # whether torch_npu 2.13 changes the same targets
    also_changes: str = ""  # the attributes and registries that a call changes, written as targets
    only_in: str = ""  # the versions that have the targets, if not all do


def members(owner: str, names: str) -> str:
    """Return the targets that are these attributes of a module or class."""
    separator = "." if ":" in owner else ":"
    return "".join(f"{owner}{separator}{name} " for name in names.split())
