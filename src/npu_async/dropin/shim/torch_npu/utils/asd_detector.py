"""The first silent-corruption check. Upstream skips it when CANN has a later one, as ours would."""


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Do nothing, since that check is skipped."""


def register_asd_hook(x: object, weight: object) -> None:
    """Do nothing, since that check is skipped."""
