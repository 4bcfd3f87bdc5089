"""The program that a sweep tries, and how it is started. Reading it needs no torch."""

import msgspec


class Target(msgspec.Struct, frozen=True):
    words: tuple[str, ...]
    is_script: bool
    nproc: int | None
    devices: int
    chip: str
    max_restarts: int
    keep_survivors: bool
    skip_after: float | None
    unchecked: tuple[str, ...]
