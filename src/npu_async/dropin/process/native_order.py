"""Hands a process's clocks to the native side, where each op is checked against them."""

from npu_async.checks.order import Clock, Lane, Order, Place
from npu_async.dropin.native.load import native
from npu_async.settings.environment import Settings

_FEW_PLACES = 1024


class NativeOrder(Order):
    """Works out the clocks on the core's thread, and passes each change to the native side.

    It shares its ticks with the ops, of which it hears only a count.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, native.next_tick)
        self._most_places = _FEW_PLACES

    def hold_back(self, lane: Lane, after: Clock) -> Place:
        place = super().hold_back(lane, after)
        native.set_clock(lane, place.clock)
        if len(self.places) > self._most_places:
            self.advance_host({})  # which forgets the places that the host has waited for
        return place

    def place_work(self, op: int, place: Place) -> None:
        super().place_work(op, place)
        native.place_work(op, place.lane, place.clock)

    def advance_host(self, clock: Clock) -> None:
        # The native side's clock also has the waits within blocking ops.
        self.host = native.advance_host(clock)
        if len(self.places) > self._most_places:
            self.forget_reached()
            self._most_places = _FEW_PLACES + 2 * len(self.places)
