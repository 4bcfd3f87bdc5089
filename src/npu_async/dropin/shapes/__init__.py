"""Runs a script with no values in its large tensors."""
