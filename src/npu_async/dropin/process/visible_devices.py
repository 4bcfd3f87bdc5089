"""Knows which devices a process sees, and notes a mask that does not do what it seems to."""

import os

from npu_async.dropin import environment
from npu_async.dropin.notes import note
from npu_async.settings.visible import Visible

_SHOWN = 200  # characters of a mask


class VisibleDevices:
    """Follows the mask in the environment until the runtime is initialised, and then keeps it."""

    def __init__(self) -> None:
        self.mask: str | None = None  # the one that was fixed
        self._fixed: Visible | None = None
        self._notes_a_late_mask = True

    @property
    def is_fixed(self) -> bool:
        return self._fixed is not None

    def current(self) -> Visible:
        """Return the devices that were fixed, or else those that the mask gives now."""
        name, mask = environment.MASK, os.environ.get(environment.MASK)
        if self._fixed is not None:
            # A later mask is met under Ray, which reuses its workers.
            if mask is not None and mask != self.mask and self._notes_a_late_mask:
                note(
                    f"{name}={mask[:_SHOWN]} was set after the first use of a device, so this "
                    f"process keeps {_mapping(self._fixed)}"
                )
            return self._fixed
        visible = environment.visible()
        if mask == "":
            note(f"{name} is set but empty, which gives no device; unset it")
        elif visible.problem and mask:
            note(f"{name}={mask[:_SHOWN]} gives {_mapping(visible)}: {visible.problem}")
        return visible

    def fix(self, visible: Visible) -> None:
        """Keep these devices for the rest of the process, whatever becomes of the mask."""
        self._fixed, self.mask = visible, os.environ.get(environment.MASK)

    def note_missing(self, index: int) -> None:
        """Say why the process has no device with this index."""
        why = "see --devices" if self.mask is None else f"{environment.MASK}={self.mask[:_SHOWN]}"
        note(f"there is no npu:{index} ({why}); it has {_mapping(self.current())}")

    def after_bad_fork(self) -> None:
        """Say no more of the mask, in a forked child that can use no device anyway."""
        self._notes_a_late_mask = False


def _mapping(visible: Visible) -> str:
    """Say which physical device each index stands for."""
    pairs = (f"npu:{n} = device {physical}" for n, physical in enumerate(visible.physical_ids))
    return ", ".join(pairs) or "no device"
