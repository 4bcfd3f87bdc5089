"""The event loop with its clock, and the tasks with their queues."""
