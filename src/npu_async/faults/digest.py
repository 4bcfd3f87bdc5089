"""A fingerprint of a program's result. Scenario files store it, so version 1 must not change."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

VERSION = "v1-"
_NOTHING = b"None,"
_MAX_DEPTH = 50


class _NotComparableError(Exception):
    pass


def digest_of(value: object) -> str | None:
    """Return a digest of a value.

    Return None if it holds nothing but None, or something that cannot be told by its value.
    """
    digest, says_something = hashlib.sha256(), False
    try:
        for part in _parts(value, 0):
            digest.update(part)
            says_something |= part != _NOTHING and not isinstance(part, _Length)
    except _NotComparableError:
        return None
    return VERSION + digest.hexdigest()[:16] if says_something else None


class _Length(bytes):
    """Marks the part that only gives a container's length, which alone says nothing."""


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    """Yield bytes that are the same for equal values in any process.

    It imports no torch unless it meets a tensor.
    """
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if hasattr(value, "untyped_storage"):
        import torch

        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "tobytes"):
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple) and depth < _MAX_DEPTH:
        yield _Length(f"[{len(value)}".encode())
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth + 1)
    elif isinstance(value, set | frozenset):
        yield from sorted(b"".join(_parts(item, depth + 1)) for item in value)
    elif value is None or isinstance(value, str | bytes | int | float | complex):
        yield f"{value!r},".encode()
    else:
        raise _NotComparableError
