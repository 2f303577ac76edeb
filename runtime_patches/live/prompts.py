"""Searches a request's prompt for its markers, without holding the event loop for long."""

from __future__ import annotations

import asyncio
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from markertrace.format.bodies import Settings

#: About 0.15 ms of work. A longer prompt takes several turns of the event loop, and its prefill takes far longer.
TOKENS_IN_A_TURN = 8192


class PromptReader:
    """Packs a prompt into an array, a part at a time, and then has `describe` make the request's settings from it."""

    def __init__(self, tokens: Sequence[int], describe: Callable[[NDArray[np.uint32]], Settings]) -> None:
        self._tokens, self._describe = tokens, describe
        self._packed = array("I")
        self._settings: Settings | None = None

    def read_in_turns(self) -> None:
        """Read one part now, and leave the next to the event loop."""
        if self._read_a_part():
            return
        try:
            asyncio.get_running_loop().call_soon(self.read_in_turns)
        except RuntimeError:  # the offline LLM has no event loop to hold up
            self.settings()

    def settings(self) -> Settings:
        """Reads whatever is left first, as after an early abort."""
        while (settings := self._read_a_part()) is None:
            pass
        return settings

    def _read_a_part(self) -> Settings | None:
        """Returns the settings once there is no more to read."""
        if self._settings is None:
            first = len(self._packed)
            self._packed.fromlist(list(self._tokens[first : first + TOKENS_IN_A_TURN]))
            if len(self._packed) == len(self._tokens):
                self._settings = self._describe(np.frombuffer(self._packed, np.uint32))
                self._packed = array("I")  # a request can run for minutes, and needs it no more
        return self._settings
