"""What a job's processes share: its store, and the hub that serves them through it."""
