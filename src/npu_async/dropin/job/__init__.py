"""The coordinator that a job's processes share, and the socket through which they reach it."""
