"""How far a script's hosts run past a fault's point before its error, or the stop, meets them."""

import random
import re

from npu_async.errors import InputError

LATE = 100_000  # ops; a host blocks long before, unless it needs no other rank
DEFAULT = "0/late"
_FORM = re.compile(r"(\d{1,5}|late)(/(\d{1,5}|late))+", re.ASCII)
_DRAWN_RANKS = 16
_SEEDED_OPS = 256


def check_landing(text: object) -> None:
    """Refuse a landing that is not of the form `3/12/late`."""
    if not isinstance(text, str) or not _FORM.fullmatch(text):
        raise InputError(
            "landing must be two or more parts, for the faulty rank and then for the others, each "
            f"`late` or a count below 100,000, as in {DEFAULT} or 3/12/late; not {text!r}"
        )


def ops_until_landing(landing: str, rank: int, faulty_rank: int) -> int:
    """Return how many ops a rank's host issues past the fault's point before it is met.

    The other ranks take the parts after the first in turn.
    """
    own, *others = landing.split("/")
    place_among_others = rank - 1 if rank > faulty_rank else rank
    count = own if rank == faulty_rank else others[place_among_others % len(others)]
    return LATE if count == "late" else int(count)


def seeded_landing(seed: int, fault: int) -> str:
    """Return the landing that a job's seed chooses for a fault.

    The error stays prompt, since by a later one the host may have freed the fault's target.
    """
    if seed == 0:
        return DEFAULT
    return f"0/{_draw_parts(random.Random(f'{seed}:{fault}:landing'), _DRAWN_RANKS, _SEEDED_OPS)}"


def draw_landing(rng: random.Random, ranks: int, ops_in_a_step: int) -> str:
    """Draw a landing for `explore`, in which no count goes past one step."""
    own = rng.choice(["0", _draw_parts(rng, 1, ops_in_a_step)])
    return f"{own}/{_draw_parts(rng, max(1, min(ranks - 1, _DRAWN_RANKS)), ops_in_a_step)}"


def _draw_parts(rng: random.Random, count: int, most: int) -> str:
    """Draw so many parts of a landing, each `late`, 0 or a count of up to `most`."""
    most = min(most, LATE - 1)
    return "/".join(
        str(rng.choice(["late", 0, *rng.choices(range(most + 1), k=2)])) for _ in range(count)
    )
