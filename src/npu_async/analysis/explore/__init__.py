"""Sweeps faults over a program: where they can strike, what each run gave, and the search."""
