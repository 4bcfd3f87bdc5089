"""Writes the tables of docs/variables.md from the table of variables."""

from npu_async.settings.variables.row import Use
from npu_async.settings.variables.table import TABLE

MARKER = "<!-- `make golden` writes the rest from the table. -->\n"


def lines():
    for use, rows in TABLE.items():
        effect = "On hardware" if use is Use.NONE else "Meaning"
        yield from (
            "",
            f"## {use.value}",
            "",
            f"| Variable | Default | {effect} |",
            "|---|---|---|",
        )
        for row in rows:
            names = ", ".join(f"`{name}`" for name in row.names.split())
            default = f"`{row.default}` " if row.default else ""
            yield f"| {names} | {default}| {row.effect} |"


def rewritten(page):
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines()) + "\n"
