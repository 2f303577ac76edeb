"""The front end's account of one output: what was observed of each token's row."""

from __future__ import annotations

from markertrace.format.bodies import Commit, End, Lost, RecordBody, Settings, Stores
from markertrace.format.records import DECLINED, UNSEEN
from markertrace.runtime_patches.live.notes import NO_STORE, Note


class Ledger:
    """Counts the tokens that came, and keeps the few notes that are not NO_STORE."""

    __slots__ = ("_notes", "count", "fault")

    def __init__(self) -> None:
        self.count = 0  # a caller that has seen NO_STORE may add to this itself
        self.fault = ""  # why the account cannot be trusted, if it cannot
        self._notes: list[tuple[int, Note]] = []  # each with the index of its first token

    def take(self, count: int, note: str | None) -> None:
        """`count` tokens came with this note. It covers more if the scheduler cut the step at a stop."""
        if note != NO_STORE:
            decoded = Note("", []) if note is None else Note.decode(note)
            observations = decoded.observations[:count].ljust(count, UNSEEN)
            self._notes.append((self.count, Note(observations, [row for row in decoded.stores if row.row < count])))
        self.count += count

    def records(self, settings: Settings, tokens: list[int]) -> list[RecordBody]:
        """What one rank would have logged of these tokens. A stop string can leave fewer of them than came."""
        if self.fault:
            return [settings, Lost(self.fault)]
        letters, stores = bytearray(DECLINED.encode() * self.count), []
        for first, note in self._notes:
            letters[first : first + len(note.observations)] = note.observations.encode()
            stores += [store for store in note.stores if first + store.row < len(tokens)]
        observations = letters[: len(tokens)].decode().ljust(len(tokens), UNSEEN)
        start = settings.prompt_length
        return [settings, Stores(stores), Commit(start, observations, tokens), End(start + len(tokens), steps=None)]
