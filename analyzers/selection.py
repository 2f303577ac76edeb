"""Picks the requests of a receipt by id and by time."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from markertrace.durations import seconds_in
from markertrace.errors import MarkertraceError
from markertrace.format.names import WantedIds, ids_without_a_request
from markertrace.format.times import iso_time

Moment = str | datetime


class Selection:
    """With nothing given, it takes every request. It keeps count of what it was asked, to say what it left out."""

    def __init__(self, ids: str | Sequence[str] | None, since: Moment | None, until: Moment | None) -> None:
        self._id_list = [ids] if isinstance(ids, str) else list(ids or ())
        self._ids = WantedIds(self._id_list) if self._id_list else None
        now = datetime.now(UTC)
        self._since = None if since is None else _seconds(since, "--since", now)
        self._until = None if until is None else _seconds(until, "--until", now)
        if self._since is not None and self._until is not None and self._since > self._until:
            raise MarkertraceError(
                f"--since is {iso_time(self._since)}, which is after --until, {iso_time(self._until)}. Swap them."
            )
        self._names_found: set[str] = set()
        self._times_seen: set[int] = set()
        self._without_a_time = 0

    def has_name(self, name: str) -> bool:
        if self._ids is not None and self._ids.has_name(name):
            self._names_found.add(name)
        return self._ids is None or name in self._names_found

    def has_response(self, response_id: str | None) -> bool:
        if response_id is not None and self.names(response_id):
            self._names_found.add(response_id)
        return self._ids is None or response_id in self._names_found

    def names(self, response_id: str | None) -> bool:
        """Whether it was asked for by its id."""
        return self._ids is not None and self._ids.has_response(response_id)

    def has_time(self, time: int | None) -> bool:
        if self._since is None and self._until is None:
            return True
        if time is None:
            self._without_a_time += 1
            return False
        self._times_seen.add(time)
        return (self._since is None or self._since <= time) and (self._until is None or time <= self._until)

    @property
    def wanted(self) -> str:
        """Reads on from "requests". It is empty if all are wanted."""
        parts = []
        if self._id_list:
            parts.append(f"with the id {' or '.join(self._id_list)}")
        if self._since is not None:
            parts.append(f"since {iso_time(self._since)}")
        if self._until is not None:
            parts.append(f"until {iso_time(self._until)}")
        return " ".join(parts)

    @property
    def ids_not_found(self) -> str:
        """A sentence, as the other ids' requests would otherwise pass for the whole answer."""
        absent = ids_without_a_request(self._id_list, self._names_found)
        return f" Nothing was found with the id {' or '.join(absent)}." if absent else ""

    @property
    def times_seen(self) -> str:
        """Sentences about the requests whose time was looked at."""
        sentences = []
        if self._times_seen:
            first, last = iso_time(min(self._times_seen)), iso_time(max(self._times_seen))
            sentences.append(f" The requests that were read are from {first} to {last}.")
        if self._without_a_time:
            sentences.append(f" Left out, as no trace gives their time: {self._without_a_time}.")
        return "".join(sentences)


def _seconds(moment: Moment, flag: str, now: datetime) -> int:
    """Since 1970. A time without a zone is local, as everywhere in Python."""
    try:
        if isinstance(moment, str):
            ago = seconds_in(moment)
            moment = datetime.fromisoformat(moment.strip()) if ago is None else now - timedelta(seconds=ago)
        return int(moment.astimezone(UTC).timestamp())
    except (ValueError, OverflowError):
        advice = "Give how long ago, such as 30m, 1h or 2d, or an ISO time, such as 2026-03-01T14:00Z."
        raise MarkertraceError(f"{flag} is {str(moment)!r}. {advice}") from None
