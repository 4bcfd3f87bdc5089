"""Which encoding a text file was saved in."""

import codecs


def encoding_of(start: bytes) -> str:
    """UTF-8 with or without a byte order mark, or the UTF-16 that PowerShell's `>` writes."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
