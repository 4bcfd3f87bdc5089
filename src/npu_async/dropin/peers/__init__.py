"""Plays the absent ranks of a folded job wherever ranks meet outside HCCL."""
