"""Makes variants of the docs' examples, for tests and benchmarks.

Each edit is checked. Otherwise a change to an example would leave its variant the same as the
original, and a test of the variant would show nothing.
"""


def edited(script, target, replacements=None, without_lines=None):
    """Write a variant of `script` to `target`, and return that path.

    Each key of `replacements` must occur exactly once, and gives way to its value. All lines that
    begin with `without_lines`, after their indent, are left out, and there must be some.
    """
    text = script.read_text()
    for old, new in (replacements or {}).items():
        if text.count(old) != 1:
            raise ValueError(f"{script.name} has {old!r} {text.count(old)} times, and not once")
        text = text.replace(old, new)
    if without_lines is not None:
        lines = text.splitlines(keepends=True)
        kept = [line for line in lines if not line.lstrip().startswith(without_lines)]
        if kept == lines:
            raise ValueError(f"{script.name} has no line that begins with {without_lines!r}")
        text = "".join(kept)
    target.write_text(text)
    return target
