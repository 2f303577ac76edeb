"""Opens what a study reads: a receipt, or a bundle, which also knows what was asked and what came back."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.inputs.bodies import read_bodies
from markertrace.analyzers.inputs.sources import expand, ignore
from markertrace.analyzers.responses.choices import read_responses
from markertrace.bundles.layout import OUTCOME, Role
from markertrace.bundles.manifest import member, read_document
from markertrace.bundles.stored_entry import StoredEntry
from markertrace.bundles.verify import Bundle, verify
from markertrace.errors import MarkertraceError
from markertrace.report.reading import OpenedReceipt, open_receipt
from markertrace.report.schema import ReceiptDocument


class _RequestOutcome(msgspec.Struct):
    name: str
    right_answer: bool | None
    judged: list[msgspec.Raw]  # one for each of its entries in the receipt
    right_by_choice: list[bool] = []

    def answers(self) -> list[bool]:
        """A released run checked only a response's first choice."""
        return self.right_by_choice or ([] if self.right_answer is None else [self.right_answer])


class _RunOutcome(msgspec.Struct):
    """The part of run.json that a study reads."""

    requests: list[_RequestOutcome]


@dataclass(frozen=True)
class Exchange:
    """A request that a run sent, and its reply. Their files are read only when asked for."""

    folder: Path
    name: str
    request_file: str
    response_file: str
    right_by_choice: list[bool]

    def request_body(self) -> dict[str, Any]:
        return read_document(self.folder, self.request_file, dict[str, Any])

    def choices(self) -> list[Choice]:
        """What the client received, streamed or not."""
        (source,) = expand(member(self.folder, self.response_file))
        responses = (response for body in read_bodies(source, ignore) for response in read_responses(body))
        return [choice for response in responses for choice in response.choices]


@dataclass(frozen=True)
class StudiedRequest:
    """One entry of a receipt, which is one choice of a response."""

    number: int  # its place in the receipt, from 0
    entry: StoredEntry
    exchange: Exchange | None  # None in a bare receipt

    @property
    def right_answer(self) -> bool | None:
        """None if its case has no answer."""
        by_choice = dict(enumerate(self.exchange.right_by_choice)) if self.exchange else {}
        return by_choice.get(self.entry.choice or 0)

    def response(self) -> Choice | None:
        choices = self.exchange.choices() if self.exchange else []
        return next((choice for choice in choices if choice.number == self.entry.choice and not choice.flaw), None)


@dataclass(frozen=True)
class Source:
    path: Path
    receipt: OpenedReceipt
    bundle: Bundle | None

    @property
    def name(self) -> str:
        return self.path.absolute().name

    @property
    def head(self) -> ReceiptDocument:
        return self.receipt.document

    def count_not_judged(self) -> int:
        """The requests that the run sent and that have no entry, such as those that failed. 0 for a bare receipt."""
        return sum(not outcome.judged for outcome in _outcomes(self.bundle)) if self.bundle else 0

    def requests(self) -> Iterator[StudiedRequest]:
        """Each in turn. A receipt that contradicts itself is refused once the last has been read."""
        exchanges = _exchange_of_each_entry(self.bundle, len(self.head.requests)) if self.bundle else []
        for number, (entry, exchange) in enumerate(itertools.zip_longest(self.receipt.requests(), exchanges)):
            yield StudiedRequest(number, entry, exchange)


def open_source(path: Path) -> Source:
    """A folder must be a bundle that is as it was sealed. Of its receipts, the one under the plan's rules is read."""
    if not path.is_dir():
        return Source(path, open_receipt(path), None)
    bundle = verify(path)
    if not bundle.analyses:
        raise _no_receipt(bundle)
    return Source(path, open_receipt(member(path, bundle.analyses[0].receipt)), bundle)


def _no_receipt(bundle: Bundle) -> MarkertraceError:
    way_out = "Give the bundle of a run with a traced server."
    if added := bundle.with_role(Role.RECEIPT):
        way_out = f"To use one that was added later, give its file, such as {bundle.folder / added[0]}."
    return MarkertraceError(f"{bundle.folder} has no receipt of its own, as its run analyzed no request. {way_out}")


def _outcomes(bundle: Bundle) -> list[_RequestOutcome]:
    return read_document(bundle.folder, OUTCOME, _RunOutcome).requests if bundle.with_role(Role.OUTCOME) else []


def _exchange_of_each_entry(bundle: Bundle, entries: int) -> list[Exchange]:
    """Empty unless run.json accounts for every entry, as only their order ties them to requests."""
    analysis = bundle.analyses[0]
    judged = [outcome for outcome in _outcomes(bundle) if outcome.judged]
    has_all_files = len(judged) == len(analysis.requests) == len(analysis.responses)
    if not has_all_files or sum(len(each.judged) for each in judged) != entries:
        return []
    exchanges = []
    for outcome, request_file, response_file in zip(judged, analysis.requests, analysis.responses, strict=True):
        exchange = Exchange(bundle.folder, outcome.name, request_file, response_file, outcome.answers())
        exchanges += [exchange] * len(outcome.judged)
    return exchanges
