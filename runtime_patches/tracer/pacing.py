"""When the writer works, so that it delays decode steps as little as it can."""

from __future__ import annotations

import time

#: Python takes the GIL from a busy thread only after 5 ms, so the writer gives it up sooner, after this long.
TURN_S = 0.001
#: Long enough for a waiting thread to wake and take the GIL.
PAUSE_S = 0.00005
_PERIOD_STEP_S = 0.25


class Pacer:
    """Cuts a round of work into short turns."""

    def __init__(self) -> None:
        self._turn_ends = 0.0

    def begin_turn(self) -> None:
        self._turn_ends = time.perf_counter() + TURN_S

    def pause_if_due(self) -> None:
        if time.perf_counter() > self._turn_ends:
            time.sleep(PAUSE_S)
            self.begin_turn()


def period_for(live_requests: int) -> float:
    """Seconds between rounds. Each round visits every live request, so a busy server gets fewer rounds of more steps.

    There are only three periods, so that ranks which count a few requests more or less still choose the same.
    """
    wanted = min(0.5 + 0.002 * live_requests, 1.0)
    return round(wanted / _PERIOD_STEP_S) * _PERIOD_STEP_S


def until_next_round(period_s: float) -> float:
    """Rounds start on multiples of the wall clock. One rank's delay holds up all, so they had best share it."""
    return period_s - time.time() % period_s
