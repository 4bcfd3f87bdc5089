"""Ranks and clusters: the calls that a program can make, and the async API over them."""
