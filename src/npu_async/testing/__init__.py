"""Assertions for tests. The pytest plugin beside them loads by itself."""

from npu_async.testing.assertions import assert_latency, assert_order
from npu_async.testing.scripts import ScriptResult

__all__ = ["ScriptResult", "assert_latency", "assert_order"]
