"""Turns a body into replies: each whole response as it is, and each stream's events joined into one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from markertrace.analyzers.inputs.bodies import Body
from markertrace.analyzers.inputs.events import EventKind, event_kind
from markertrace.analyzers.responses.chat_api import ChunkStream, id_of
from markertrace.analyzers.responses.errors import ApiError, error_in
from markertrace.analyzers.responses.fields import Json, object_in, objects_in, text_in
from markertrace.analyzers.responses.messages_api import MessageStream
from markertrace.analyzers.responses.responses_api import ResponseStream
from markertrace.strict_json import CutShort, Malformed, TooDeep, loads, require


class Stream(Protocol):
    """One route's way of joining events."""

    @property
    def is_finished(self) -> bool: ...

    def takes(self, event: Json) -> bool:
        """False if the event must belong to a later stream."""

    def add(self, event: Json) -> None: ...

    def body(self) -> Json: ...


_STREAMS: dict[EventKind, type[Stream]] = {
    EventKind.CHUNK: ChunkStream,
    EventKind.RESPONSE: ResponseStream,
    EventKind.MESSAGE: MessageStream,
}


@dataclass
class Reply:
    """What the server sent for one request: a whole value, or a stream."""

    whole: Any = None
    stream: Stream | None = None
    error: ApiError | None = None  # from an event that ended the stream
    cut: Malformed | None = None  # if the stream broke off inside an event

    @property
    def value(self) -> Any:
        return self.stream.body() if self.stream else self.whole

    @property
    def is_open(self) -> bool:
        return self.stream is not None and not self.stream.is_finished and self.error is None

    @property
    def may_yet_fail(self) -> bool:
        """Chunks do not say how many choices are to come, so only [DONE] shows that all went well."""
        return self.is_open or (isinstance(self.stream, ChunkStream) and self.error is None)


def replies_in(body: Body) -> Iterator[Reply]:
    """In the order in which they began. Raises Malformed after the last reply that the damage cannot have touched."""
    return _from_events(body.events) if body.events else _from_values(body.values())


def _from_events(events: Sequence[bytes]) -> Iterator[Reply]:
    """Server-sent events, all of which belong to streams."""
    joiner = _Joiner()
    for number, event in enumerate(events, start=1):
        try:
            joiner.add_event(loads(event))
        except TooDeep:
            raise
        except Malformed as error:
            located = Malformed(f"in event {number}, {error}")
            if not (isinstance(error, CutShort) and number == len(events) and joiner.break_off(located)):
                raise located from None
    yield from joiner.replies


def _from_values(values: Iterator[Any]) -> Iterator[Reply]:
    """JSON values, each of which may be a whole response or an event as an SDK dumps it."""
    joiner = _Joiner()
    try:
        for value in values:
            if joiner.expects(value):
                joiner.add_event(value)
            elif joiner.replies:
                joiner.replies.append(Reply(value))
            else:
                yield Reply(value)
    except Malformed as error:
        if not (isinstance(error, CutShort) and joiner.break_off(error)):
            yield from (reply for reply in joiner.replies if not reply.is_open)
            raise
    yield from joiner.replies


class _Joiner:
    """Gives each event to its stream. Streams may be mixed as far as their events have ids."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self._by_id: dict[tuple[EventKind, str | None], Reply] = {}
        self._latest: Reply | None = None

    def expects(self, value: Any) -> bool:
        """Whether a value is an event. Some look like whole responses, and are known only by what came before."""
        if event_kind(value):
            return True
        if type(value) is not dict or self._latest is None:
            return False
        if "choices" not in value:
            return self._latest.is_open and error_in(value) is not None
        if any(entry.get("message") is not None for entry in objects_in(value, "choices")):
            return False
        response_id = text_in(value, "id") or text_in(value, "request_id") or None
        return self._continued_by(EventKind.CHUNK, response_id, value) is not None

    def add_event(self, event: Any) -> None:
        require(type(event) is dict, "it is not a JSON object")
        kind = event_kind(event) or EventKind.CHUNK
        if kind == EventKind.WRAPPED_CHUNK:
            kind, event = EventKind.CHUNK, object_in(event, "chunk")
        if kind == EventKind.REDUNDANT:
            return
        error = error_in(event)
        names_its_stream = event.get("id") and event.get("choices")
        if error and not names_its_stream and self._latest and self._latest.may_yet_fail:
            self._latest.error = error._replace(server_failed=True)  # whatever its code, that request had begun
        else:
            self._add_to_its_stream(kind, event, error)

    def break_off(self, error: Malformed) -> bool:
        """Ends the latest stream with an event that is cut short. False if that stream had ended already."""
        if self._latest is None or not self._latest.is_open:
            return False
        self._latest.cut = error
        return True

    def _add_to_its_stream(self, kind: EventKind, event: Json, error: ApiError | None) -> None:
        stream_id = _stream_id(kind, event)
        reply = self._continued_by(kind, stream_id, event)
        if error:
            is_refusal = reply is None and error.server_failed is False
            error = error._replace(server_failed=not is_refusal)
        if reply is None:
            reply = Reply(stream=_STREAMS[kind]())
            self.replies.append(reply)
        assert reply.stream is not None, "only streams are filed by id"
        reply.stream.add(event)
        reply.error = error
        self._latest = self._by_id[kind, stream_id] = reply
        if kind != EventKind.CHUNK:  # most of these events have no id, and follow one that has
            self._by_id[kind, None] = reply

    def _continued_by(self, kind: EventKind, stream_id: str | None, event: Json) -> Reply | None:
        reply = self._by_id.get((kind, stream_id))
        if reply is None or reply.stream is None or reply.error:
            return None
        return reply if reply.stream.takes(event) else None


def _stream_id(kind: EventKind, event: Json) -> str | None:
    if kind == EventKind.CHUNK:
        return id_of(event)
    return id_of(object_in(event, "response") or object_in(event, "message"))
