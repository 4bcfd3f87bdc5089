"""Writes the tables of docs/patches.md from the table of patches."""

import itertools

from audit.left_out_patches import LEFT_OUT

from npu_async.patches.table import TABLE

MARKER = "<!-- `make golden` writes the rest from the table. -->\n"
MOST_NAMES_SHOWN = 6


def shown(targets):
    """Name each module once, and cut a long row short."""
    names = [target.split(":") for target in targets.split()]
    groups = itertools.groupby(names[:MOST_NAMES_SHOWN], key=lambda pair: pair[0])
    text = "; ".join(
        f"`{module}`: " + ", ".join(f"`{name}`" for _, name in pairs) for module, pairs in groups
    )
    more = len(names) - MOST_NAMES_SHOWN
    return f"{text}, and {more} more" if more > 0 else text


def lines():
    for when, rows in TABLE.items():
        yield from ("", f"## {when.value}", "", "| Target | Is | Why | torch_npu too |")
        yield "|---|---|---|---|"
        for row in rows:
            reason = f"{row.reason} Only in {row.only_in}." if row.only_in else row.reason
            upstream = "yes" if row.in_torch_npu else "no"
            yield f"| {shown(row.targets)} | {row.how.value} | {reason} | {upstream} |"
    yield from ("", "## What only torch_npu changes", "", "| Target | Why it is left out |")
    yield "|---|---|"
    for row in LEFT_OUT:
        yield f"| {shown(row.targets)} | {row.reason} |"


def rewritten(page):
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines()) + "\n"
