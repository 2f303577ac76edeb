"""Works out how to know each of our requests in a marker-trace/v1 log. For any other log it gives nothing."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence

from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.plans.api.client import JsonObject, json_object
from markertrace.plans.capture.anvil_excerpt import AnvilSignature
from markertrace.plans.recording.events import LogCheckpoint, Sending
from markertrace.plans.recording.journal import Analyzable, Journal

NO_SIGNATURE = (
    "marker-trace/v1 has no ids, and either the reply has no prompt_token_ids or the log was rotated after a kill."
)


class AnvilSignatures:
    """A signature needs a checkpoint of the log from before the request, and the request's reply."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._earlier_starts: dict[int, Counter[bytes]] = {}
        self._signatures: dict[int, AnvilSignature] = {}

    @property
    def are_needed(self) -> bool:
        return self._journal.candidate.format == ANVIL

    @property
    def lost_checkpoints(self) -> list[LogCheckpoint]:
        """Those that a killed run took. The journal has only their hashes, as the lines may be bystanders'."""
        return [each for each in self._journal.events_of(LogCheckpoint) if each.number not in self._earlier_starts]

    def take_checkpoint(self, start_lines: Sequence[bytes]) -> None:
        """Note that none of these lines starts the request that is about to be sent."""
        if self.are_needed:
            number = self._journal.count(Sending) + 1
            self._earlier_starts[number] = Counter(start_lines)
            self._journal.record_after(LogCheckpoint(number, len(start_lines), _digest(start_lines)))

    def recover_checkpoints(self, start_lines: Sequence[bytes]) -> None:
        """A checkpoint stays lost if the log no longer begins as it did."""
        for checkpoint in self.lost_checkpoints:
            earlier = start_lines[: checkpoint.starts]
            if _digest(earlier) == checkpoint.sha256:
                self._earlier_starts[checkpoint.number] = Counter(earlier)

    def by_number(self) -> dict[int, AnvilSignature]:
        if not self.are_needed:
            return {}
        for place, request in enumerate(self._journal.analyzable(), start=1):
            is_due = request.number in self._earlier_starts and request.number not in self._signatures
            if is_due and (signature := self._signature_of(request, place)):
                self._signatures[request.number] = signature
        return self._signatures

    def _signature_of(self, request: Analyzable, place: int) -> AnvilSignature | None:
        sent = self._read_json(request.request_file)
        match self._read_json(request.response_file):
            case {"prompt_token_ids": list(prompt), "choices": [dict(choice), *_]}:
                tokens = choice.get("token_ids")
                return AnvilSignature(
                    earlier_starts=self._earlier_starts[request.number],
                    prompt_length=len(prompt),
                    budget=sent.get("thinking_token_budget"),
                    max_tokens=sent.get("max_tokens"),
                    tokens=tokens if isinstance(tokens, list) else [],
                    place=place,
                )
        return None

    def _read_json(self, name: str) -> JsonObject:
        try:
            return json_object(self._journal.read_file(name))
        except MarkertraceError:  # the disk was full, and then the run was killed
            return {}


def _digest(lines: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\n".join(lines)).hexdigest()
