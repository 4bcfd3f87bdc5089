"""Decides that a job has to start again, with other ranks real."""

from npu_async.dropin.job import wire
from npu_async.dropin.job.spec import JobSpec
from npu_async.errors import InputError


def refold_for(request: wire.AboutTheFold, spec: JobSpec) -> wire.Refold:
    """Return the fold that a process's request calls for, or raise if there is none."""
    match request:
        case wire.FoldNodes(nodes, per_node):
            why = f"the launcher asks for {nodes} nodes of {per_node} ranks"
            return wire.Refold(spec.first_fold(nodes, per_node), why)
        case wire.Unfoldable(why):
            raise InputError(why)
    return request
