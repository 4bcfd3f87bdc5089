"""Writes numbers of bytes for people."""

_UNITS = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def size_in_words(nbytes: int) -> str:
    """Write a size in the largest unit that it fills, such as "1.50 GiB"."""
    if abs(nbytes) >= 1 << 70:  # as in a damaged log
        return "out of range"
    for unit, size in _UNITS:
        if abs(nbytes) >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes} bytes"
