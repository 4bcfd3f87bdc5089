"""Reads a job's training state at each step, to check what a recovery has restored."""
