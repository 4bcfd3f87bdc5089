"""Switches a process to running by shapes, as torch_npu is imported."""

import logging

import torch

from npu_async.checks.state.hooks import never_compiled
from npu_async.dropin.native.load import native
from npu_async.dropin.shapes import predictions, reads
from npu_async.dropin.shapes.storages import LIMITS
from npu_async.ops import overloads
from npu_async.ops.row import Runs
from npu_async.ops.table import row_of, touches_data


class _Hooks:
    """Implements `ShapeHooks`. An op may run between the graphs of a compiled function."""

    facts_of = staticmethod(never_compiled(predictions.facts_of))
    predict = staticmethod(never_compiled(predictions.predict))
    note_stand_in_read = staticmethod(never_compiled(reads.note_read))


def run_by_shapes() -> None:
    """Have every op from now on go by shapes where it is large, on the host too."""
    native.run_by_shapes(_Hooks(), LIMITS)
    for name in _ops_on_host_data():
        native.register_on_host(name)
    for name in overloads.names_of_one_kernel():
        native.time_as_one_kernel(name)
    reads.watch_reads()
    # It would print a traceback for each call that only the CPU's kernel can judge.
    of_fake_tensors = logging.getLogger("torch._subclasses.fake_tensor")
    of_fake_tensors.addFilter(lambda _: not native.is_computing())


def _ops_on_host_data() -> list[str]:
    """Return the ops that read or write a host tensor's elements. The others call these."""
    # Those that make a tensor have a kernel for this key already, and only call `empty` and others.
    taken = set(torch._C._dispatch_get_registrations_for_dispatch_key("BackendSelect"))
    return [
        name
        for name in sorted({*overloads.names_with_a_cpu_kernel(), "aten::copy_"} - taken)
        if row_of(name).runs not in (Runs.AS_A_VIEW, Runs.NEVER)
        and touches_data(name.removeprefix("aten::").partition(".")[0])
    ]
