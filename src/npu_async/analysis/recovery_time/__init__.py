"""Predicts how long each stage of a recovery takes on a cluster, from the log of a job by shapes.

The log says what happened and in which order. Its clock is this machine's, and is never used for
the time between two of the program's calls.
"""
