"""What a job's processes share: its store, and the coordinator that serves them through it."""
