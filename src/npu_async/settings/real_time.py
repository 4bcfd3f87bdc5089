"""Every limit in real time that a script's job has, since a run that reaches one may not repeat."""

import msgspec

DEFAULT_SKIP_AFTER = 5.0


class RealTimeLimits(msgspec.Struct, frozen=True):
    """Holds each limit, in seconds. The log's first line records them.

    A `limit.reached` event names the field whenever one decides something that can change the
    outcome. How often a thread wakes to look or to report decides nothing, and is not here.
    """

    # The clock skips once the job has been stuck for this long, since something outside the job
    # may be about to act. `--skip-after` sets it, and None is never.
    skip_after: float | None = DEFAULT_SKIP_AFTER
    # It waits this long if a rank's main thread waits outside the emulator while another thread is
    # blocked in it, since the main thread may be waiting for something like a download.
    main_thread: float = 10.0
    # It waits this long if native code polls, since native timers do not move with a skip.
    native_poll: float = 15.0
    # It waits for a native timer that ends within this time. A longer one only guards against a
    # hang. This limit and the last are in proportion to `skip_after`.
    native_timer: float = 60.0
    # A skip stops at every poll of the program for this long, and then at fewer and fewer, since
    # half an hour of a quick poll would take minutes.
    every_poll: float = 2.0
    # It stops for this long at every poll with a period of a second or more, as those are few.
    every_slow_poll: float = 4.0
    # A rank that has been idle outside the emulator for this long is met there by a fault, since
    # it may be waiting for word of that very fault.
    landing_idle: float = 0.3
    # An error or a stop waits this long for the other ranks, since one may compute for ever.
    landing_wait: float = 5.0
    # A host that is held for a landing is let go when nothing else has moved for this long, since
    # it may hold a lock that the stop needs.
    landing_hold: float = 1.0
    # An op waits this long for a healthy collective ahead of it, since queueing doubles its cost.
    launch_grace: float = 0.05
    # A transfer by gloo stops holding the clock, since its peer may have been stopped before it.
    transfer: float = 60.0
    # A process on another node that is silent for this long is lost, as its machine may be.
    node_silence: float = 60.0
    # The job waits this long for its other nodes or ranks once its host's own program has ended.
    others_end: float = 60.0
    # A job with played ranks is ended once it has only waited for this long, since it then waits
    # for one of those. It is in proportion to `skip_after`, down to 10 s.
    standstill: float = 25.0
    # The log waits this long for the last messages of processes that have ended.
    last_messages: float = 1.0
    # A process has this long to write where its threads stand, since it may be stopped.
    stacks: float = 2.0
    # Ranks have this long between SIGTERM and SIGKILL, as under torchrun.
    rank_exit: float = 30.0
    # Any other process has this long, since it has nothing to save.
    process_exit: float = 3.0


LIMITS = RealTimeLimits()
