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
    if not isinstance(text, str) or not _FORM.fullmatch(text):
        raise InputError(
            "landing must be two or more parts, for the faulty rank and then for the others, each "
            f"`late` or a count below 100,000, as in {DEFAULT} or 3/12/late; not {text!r}"
        )


def ops_until_landing(landing: str, rank: int, faulty_rank: int) -> int:
    own, *others = landing.split("/")
    count = own if rank == faulty_rank else others[(rank - (rank > faulty_rank)) % len(others)]
    return LATE if count == "late" else int(count)


def seeded_landing(seed: int, fault: int) -> str:
    """The error stays prompt: by a later one, the host may have freed the fault's target."""
    if seed == 0:
        return DEFAULT
    return f"0/{_draw(random.Random(f'{seed}:{fault}:landing'), _DRAWN_RANKS, _SEEDED_OPS)}"


def draw_landing(rng: random.Random, ranks: int, ops_in_a_step: int) -> str:
    own = rng.choice(["0", _draw(rng, 1, ops_in_a_step)])
    return f"{own}/{_draw(rng, max(1, min(ranks - 1, _DRAWN_RANKS)), ops_in_a_step)}"


def _draw(rng: random.Random, count: int, most: int) -> str:
    most = min(most, LATE - 1)
    return "/".join(
        str(rng.choice(["late", 0, *rng.choices(range(most + 1), k=2)])) for _ in range(count)
    )
