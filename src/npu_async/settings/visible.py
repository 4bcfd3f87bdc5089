"""The rules of ASCEND_RT_VISIBLE_DEVICES."""

import re
from typing import NamedTuple


class Visible(NamedTuple):
    physical_ids: tuple[int, ...]  # by logical index
    problem: str = ""  # why the mask gives fewer devices than it seems to name


def visible_devices(mask: str | None, physical_count: int) -> Visible:
    """Apply a mask. As on hardware a bad one never raises: it shortens or empties the list."""
    if mask is None:
        return Visible(tuple(range(physical_count)))
    readable = re.split(r"[^0-9,]", mask, maxsplit=1)[0]
    problem = "" if readable == mask else f"reading stops at {mask[len(readable)]!r}"
    ids: list[int] = []
    for item in readable.split(","):
        if not item:
            return Visible(tuple(ids), problem or "reading stops at an empty item")
        # Python refuses to convert very long digit strings; any such id is out of range.
        device = int(item) if len(item) < 100 else physical_count
        if ids and device <= ids[-1]:
            return Visible((), f"ids must ascend, but {device} follows {ids[-1]}")
        if device >= physical_count:
            return Visible(tuple(ids), f"a server has no device {item[:20]}")
        ids.append(device)
    return Visible(tuple(ids), problem)
