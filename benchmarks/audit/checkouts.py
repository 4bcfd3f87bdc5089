"""What each part of the audit is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path


class MissingCheckout(Exception):
    """A part of the audit needs a repository that the folder does not have."""


@dataclass(frozen=True)
class Checkouts:
    """A folder with upstream's repositories in it, each under its own name."""

    folder: Path

    def of(self, repository):
        """Return the checkout of a repository, given as `owner/name`."""
        checkout = self.folder / repository.partition("/")[2]
        if not checkout.is_dir():
            raise MissingCheckout(f"{checkout} should be a checkout of {repository}")
        return checkout


@dataclass(frozen=True)
class Comparison:
    """One of upstream's lists beside one of ours.

    `uncovered` says, for each name on which the two differ, what is wrong in a few words.
    """

    subject: str
    compared: int
    uncovered: dict[str, str]
