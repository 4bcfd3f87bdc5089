"""The ranks of each group that a folded job has made, as one of its processes has heard of them."""

from collections.abc import Sequence

# torch tells every rank of each new group, also of those that it is not in.
groups_of_the_job: list[Sequence[int]] = []
