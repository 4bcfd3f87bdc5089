"""Moves the clocks and timed waits of the program forward when the job skips time."""
