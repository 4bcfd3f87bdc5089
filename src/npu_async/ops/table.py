"""The op table: one row for each of torch's ops that the device does not treat as the CPU does.

It joins the modules in `rows/`, whose sources docs/fidelity.md gives. A fused operator's row is its
declaration in its family's file.
"""

import functools
from dataclasses import replace

from npu_async.ops import costs
from npu_async.ops.row import Row, base_name
from npu_async.ops.rows.accepted import ACCEPTED
from npu_async.ops.rows.precisions import PRECISIONS
from npu_async.ops.rows.running import RUNNING


def _joined_rows() -> dict[str, Row]:
    rows = {row.name: row for row in RUNNING}
    for name, accepts in ACCEPTED.items():
        # An overload that differs only in what it accepts is otherwise run as its op is.
        known = rows.get(name) or rows.get(base_name(name)) or Row(name)
        rows[name] = replace(known, name=name, accepts=accepts)
    for name, row in rows.items():
        if row.accepts is None:
            rows[name] = replace(row, accepts=ACCEPTED.get(row.op_name))
    for precision, overloads in PRECISIONS.items():
        for name, _, overload in (full_name.partition(".") for full_name in overloads.split()):
            row = rows.get(name) or Row(name)
            cast = (*row.autocast_overloads, overload or "default")
            rows[name] = replace(row, autocast=precision, autocast_overloads=cast)
    return rows


_BY_NAME = _joined_rows()
ROWS = tuple(_BY_NAME.values())


@functools.cache
def row_of(op: str) -> Row:
    """Return the row for a name such as `aten::add_.Tensor`. An op with none gets the defaults."""
    name, overload = base_name(op), op.partition(".")[2] or "default"
    return _BY_NAME.get(f"{name}.{overload}") or _BY_NAME.get(name) or _default_row(name)


def _default_row(name: str) -> Row:
    if name.startswith("_foreach_"):
        return Row(name, cost=costs.by_list, is_one_kernel=True)
    return Row(name)


def touches_data(op: str) -> bool:
    """Return whether an op that is no view reads or writes the elements of its arguments."""
    return not (op.startswith("new_") or op.endswith("_like") or op in ("set_", "resize_"))
