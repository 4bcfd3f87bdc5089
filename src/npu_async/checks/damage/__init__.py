"""Follows the bytes that a fault has damaged, by a mark that needs none of their values."""
