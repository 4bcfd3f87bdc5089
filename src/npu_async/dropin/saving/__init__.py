"""Saves and loads tensors that have no values, at next to no cost in disk, memory or time."""
