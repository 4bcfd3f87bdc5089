"""The values that the played ranks of a folded job give to a collective."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from npu_async.settings.fold import Fold

_FIRST_NUMBERS = (0, 1)  # Programs number their ranks from one of these.


def played_inputs(fold: Fold, group: Sequence[int], real: Mapping[int, Tensor]) -> list[Tensor]:
    """Return an input for each rank of a group, given those of its real ranks.

    A played rank has its model's very tensor. But where every real rank gives its own number, as
    in a test of the links, a played one does so too.
    """
    models = fold.models_in(group)
    own_number = _where_ranks_give_their_number(real)
    if own_number is None:
        return [real[model] for model in models]
    return [
        real[model] + (own_number * (rank - model)).to(real[model].dtype)
        for rank, model in zip(group, models, strict=True)
    ]


def _where_ranks_give_their_number(real: Mapping[int, Tensor]) -> Tensor | None:
    """Return the mask of the elements that follow the rank, or None if none is known to."""
    first, *others = real.values()
    is_text = first.dtype in (torch.uint8, torch.bool)  # as a pickled object is
    if is_text or not others or any(other.shape != first.shape for other in others):
        return None
    if max(real) == 1:  # Their numbers could as well be a flag that only one has set.
        return None
    mask = torch.zeros(first.shape, dtype=torch.bool)
    for start in _FIRST_NUMBERS:
        matches = [tensor == rank + start for rank, tensor in real.items()]
        mask |= torch.stack(matches).all(dim=0)
    return mask if mask.any() else None
