"""What travels with a step's tokens, from the worker to the front end.

A note says what the observer saw on the rows that one request's tokens were committed from. As it is in the same
message as they are, whatever drops the tokens drops their note. Nothing is joined by id, and nothing is waited for.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from markertrace.format.bodies import StoreRow, Stores

#: Keys in an EngineCoreOutput's `trace_headers`. The struct is positional, so it can take no field of ours.
NOTE_KEY, DROPPED_KEY = "markertrace", "markertrace-dropped"
#: The note of nearly every output: each row was observed, and had no store. An output with no note is unobserved.
NO_STORE = ""
#: Shared by all such outputs, so it must never be changed.
NO_STORE_HEADERS = {NOTE_KEY: NO_STORE}


class Note(NamedTuple):
    """Any other note than NO_STORE."""

    observations: str  # a letter for each token
    stores: list[StoreRow]

    def encode(self) -> str:
        return json.dumps([self.observations, Stores(self.stores).to_json()])

    @classmethod
    def decode(cls, text: str) -> Note:
        observations, stores = json.loads(text)
        return cls(observations, Stores.from_json(stores).rows)


class NotedTokens(list[list[int]]):
    """A ModelRunnerOutput's `sampled_token_ids`, with their notes. The output has slots, and pickle keeps these."""

    notes: dict[str, str]  # encoded, by the worker's request id. Every other request's note is NO_STORE.
    dropped: int  # requests and lines that the tracer has given up since it started
