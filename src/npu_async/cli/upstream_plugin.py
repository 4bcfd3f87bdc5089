"""A plugin that lets pytest collect test classes which were written for unittest alone."""

import unittest


def pytest_pycollect_makeitem(obj: object) -> None:
    """Give a class the method under whose name pytest makes an instance to look into.

    unittest lets that method be missing, but some of upstream's constructors look it up. Neither
    runner takes it for a test in a class that has others.
    """
    if isinstance(obj, type) and issubclass(obj, unittest.TestCase):
        has_tests = bool(unittest.defaultTestLoader.getTestCaseNames(obj))
        if has_tests and not hasattr(obj, "runTest"):
            obj.runTest = lambda _self: None  # type: ignore[attr-defined]
