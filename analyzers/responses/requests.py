"""Reads the requests that clients sent, and pairs them with responses. Only findings use them."""

from __future__ import annotations

from collections.abc import Sequence

from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.facts.request import SentRequest
from markertrace.analyzers.facts.survey import ClientSurvey
from markertrace.analyzers.inputs.bodies import Body, read_bodies
from markertrace.analyzers.inputs.sources import Digest, OnChunk, Source
from markertrace.analyzers.responses.request_body import read_request
from markertrace.strict_json import Malformed, require


class Requests:
    """The request files. One that is unusable loses the order of all, so then none is used."""

    def __init__(self, files: Sequence[Source], on_chunk: OnChunk) -> None:
        self.hashes: list[str] = []
        self._flaw: Flaw | None = None
        requests = []
        for source in files:
            digest = Digest(on_chunk)
            for body in read_bodies(source, digest.update):
                requests += self._read(body)
            self.hashes.append(digest.hexdigest())
        self._requests = [] if self._flaw else requests
        self._by_custom_id = {request.custom_id: request for request in self._requests if request.custom_id}
        self._responses = self._pairs = 0

    def _read(self, body: Body) -> list[SentRequest]:
        try:
            require(not (body.flaw or body.events), "it holds no JSON request")
            return [read_request(value) for value in body.values()]
        except Malformed as error:
            message = f"{body.where} cannot be used as a request: {error}. Pass the body as it was sent."
            self._flaw = self._flaw or Flaw(FlawKind.MALFORMED, message)
            return []

    def pair_with_next_response(self, custom_id: str | None) -> SentRequest | None:
        """Batch files pair by custom_id, and all others by order."""
        request = None
        if custom_id and self._by_custom_id:
            request = self._by_custom_id.get(custom_id)
        elif self._responses < len(self._requests):
            request = self._requests[self._responses]
        self._responses += 1
        self._pairs += request is not None
        return request

    def survey(self, response_files: int) -> ClientSurvey:
        """The pairing so far."""
        return ClientSurvey(response_files, self._responses, len(self._requests), self._pairs, self._flaw)
