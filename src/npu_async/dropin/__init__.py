"""Runs unmodified torch_npu programs on the core. It translates; the rules are the core's."""
