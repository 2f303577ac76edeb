"""Packs a request's prompt for the search for its markers, without holding the event loop for long."""

from __future__ import annotations

import asyncio
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

#: About 0.15 ms of work. A longer prompt takes several turns of the event loop, and its prefill takes far longer.
TOKENS_IN_A_TURN = 8192


class PackedPrompt:
    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens
        self._packed = array("I")

    def pack_in_turns(self) -> None:
        """Pack one part now, and leave the next to the event loop."""
        self._pack_a_part()
        if self._is_packed:
            return
        try:
            asyncio.get_running_loop().call_soon(self.pack_in_turns)
        except RuntimeError:  # the offline LLM has no event loop to hold up
            self.as_array()

    def as_array(self) -> NDArray[np.uint32]:
        """Packs whatever is left, as after an early abort."""
        while not self._is_packed:
            self._pack_a_part()
        return np.frombuffer(self._packed, np.uint32)

    @property
    def _is_packed(self) -> bool:
        return len(self._packed) == len(self._tokens)

    def _pack_a_part(self) -> None:
        if not self._is_packed:
            first = len(self._packed)
            self._packed.fromlist(list(self._tokens[first : first + TOKENS_IN_A_TURN]))
