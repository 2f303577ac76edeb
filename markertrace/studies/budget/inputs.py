"""Turns rows, receipts and bundles into one kind of record."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from markertrace.analyzers.inputs.sources import expand
from markertrace.analyzers.receipts.receipt import row_of
from markertrace.asked import asked_in
from markertrace.report.schema import ServerSummary
from markertrace.studies.budget.rows import Row, as_row, holds_rows, read_rows
from markertrace.studies.sources import Source, StudiedRequest, open_source

_BUDGET_FIELD = "thinking_token_budget"
_CAP_FIELDS = ("max_completion_tokens", "max_tokens")  # vLLM prefers the first
#: They cut the reasoning short or shape the reply, and change no token before that.
_OF_NO_EFFECT_ON_TOKENS = {_BUDGET_FIELD, *_CAP_FIELDS, "stop", "n", "stream", "logprobs", "top_logprobs"}


class Build(NamedTuple):
    """What served a request, as far as its input says."""

    model: str | None = None
    vllm: str | None = None  # with its patches
    #: A digest of vLLM's sources, its runner and the model's revision. Older receipts do not name those.
    details: bytes | None = None


class BundledRequest(NamedTuple):
    """What only a bundle knows of a request."""

    budget: int | None
    cap: int | None
    question: bytes  # a digest of the prompt
    #: A digest that requests share if they can differ only in where they are cut. None if they sample freely.
    draw: bytes | None
    right_answer: bool | None


@dataclass(slots=True)
class Record:
    row: Row
    input_number: int
    build: Build
    asked: BundledRequest | None = None

    @property
    def room(self) -> tuple[float, float]:
        """How far its reasoning could go, and how far its whole reply."""
        budget = math.inf if self.row.budget is None else self.row.budget
        cap = (self.asked and self.asked.cap) or math.inf
        return min(budget, cap), cap


@dataclass(frozen=True)
class Input:
    name: str
    records: list[Record]
    #: The requests that a run sent and that have no entry.
    not_judged: int = 0
    #: Of a receipt, which tells a bundle from another copy of itself.
    sha256: str | None = None


def read_input(path: Path, number: int) -> Input:
    name = path.absolute().name  # a page is passed on, so it shows no folders
    if not path.is_dir():
        (file,) = expand(path)
        if file.size == 0:  # the rows of a period with no requests
            return Input(name, [])
        if holds_rows(file):
            records = [Record(row, number, Build(_text_or_none(row.model))) for row in read_rows(file)]
            return Input(name, records)
    source = open_source(path)
    return Input(name, list(_records_of(source, number)), source.count_not_judged(), source.receipt.sha256)


def _records_of(source: Source, number: int) -> Iterator[Record]:
    builds: dict[str | None, Build] = {server.engine: _build_of(server) for server in source.head.servers}
    for request in source.requests():
        columns = row_of(request.entry, source.head.rules, model=None)
        if columns["spans"] is None and (output := source.receipt.output(request.entry, request.number)):
            columns["spans"] = output.spans  # the first release kept them only there
        row = as_row(columns, f"Request {request.number + 1} of {source.path}")
        build = builds.get(row.engine, Build())
        yield Record(row, number, build, _asked(request, build))


def _build_of(server: ServerSummary) -> Build:
    patches = f" with {', '.join(map(str, server.patches))}" if server.patches else ""
    details = _digest([server.sources, server.runner, server.revision]) if server.sources else None
    return Build(_text_or_none(server.model), server.vllm and f"vLLM {server.vllm}{patches}", details)


def _text_or_none(value: object) -> str | None:
    return None if value is None else str(value)


def _asked(request: StudiedRequest, build: Build) -> BundledRequest | None:
    if request.exchange is None:
        return None
    body = request.exchange.request_body()
    return BundledRequest(
        budget=_count_or_none(body.get(_BUDGET_FIELD)),
        cap=_count_or_none(next(filter(None, map(body.get, _CAP_FIELDS)), None)),
        question=_digest([body.get("messages"), body.get("prompt")]),
        draw=_draw(body, request.entry.choice, build),
        right_answer=request.right_answer,
    )


def _draw(body: dict[str, Any], choice: int, build: Build) -> bytes | None:
    asked = asked_in(body)
    if asked is None or (luck := asked.draw(choice)) is None:
        return None
    settings = [(key, value) for key, value in asked.settings if key not in _OF_NO_EFFECT_ON_TOKENS]
    return _digest([luck, settings, build.model])


def _count_or_none(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
