"""Predicts times, by playing the recorded calls of a job on the core, on virtual time."""
