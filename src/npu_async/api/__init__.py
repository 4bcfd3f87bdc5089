"""The async API: turns a program's calls into input events, and keeps its tensors and tasks."""
