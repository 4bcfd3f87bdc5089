"""Writes docs/commands.md from the commands' own help.

It reads Typer's command objects, since the Markdown that Typer prints differs between its releases.
"""

import typer.main

from npu_async.cli.main import app

MARKER = "<!-- `make golden` writes the rest from the commands' help. -->\n"
ORDER = "run explore plan explain report trace replay demo build upstream".split()


def row_of(parameter):
    """Return the table's row for an option or an argument."""
    words = [] if is_argument(parameter) else [", ".join(parameter.opts + parameter.secondary_opts)]
    if not getattr(parameter, "is_flag", False):
        words.append(parameter.metavar or "N")
    default = parameter.default
    if parameter.required:
        shown = "required"
    elif default is None or default is False:
        shown = ""
    else:
        shown = f"`{parameter.opts[0] if default is True else default}`"
    return f"| `{' '.join(words).replace(' | ', '` or `')}` | {shown} | {parameter.help} |"


def is_argument(parameter):
    return parameter.param_type_name == "argument"


def section_of(name, command, rows_of_run):
    """Yield the lines on one command. Those options of `plan` that `run` has are left out."""
    arguments = [parameter.metavar for parameter in command.params if is_argument(parameter)]
    forms = " ".join(arguments).split(" | ")
    yield from ("", f"## {name}", "", command.help, "", "```text")
    yield from (f"npu-async {name} [OPTIONS] {form}".strip() for form in forms)
    yield from ("```", "")
    rows = [row_of(parameter) for parameter in command.params if parameter.help]
    if name == "plan":
        yield from ("It takes the options of [run](#run), except `--compare`, and these:", "")
        rows = [row for row in rows if row not in rows_of_run]
    yield from ("| Option | Default | Meaning |", "|---|---|---|", *rows)


def rewritten(page):
    commands = typer.main.get_command(app).commands
    rows_of_run = [row_of(parameter) for parameter in commands["run"].params if parameter.help]
    names = sorted(commands, key=ORDER.index)
    lines = [line for name in names for line in section_of(name, commands[name], rows_of_run)]
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"
