"""Runs triton-ascend's kernels with no compiler for the device, through Triton's interpreter.

Triton's own front end checks and types a kernel, and `steps.py` records what it would have built.
A launch is one op of the device, which carries out those steps with the interpreter's operations.
"""
