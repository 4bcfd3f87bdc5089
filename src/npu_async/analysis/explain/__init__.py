"""Says what went wrong in a run, from what its ranks did. It never looks at the faults' events."""

from npu_async.analysis.explain.explainer import Explainer, explain
from npu_async.analysis.explain.remarks import why_it_may_not_repeat
from npu_async.analysis.explain.result import Explanation

__all__ = ["Explainer", "Explanation", "explain", "why_it_may_not_repeat"]
