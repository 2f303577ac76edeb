"""Say what happened to one request, from the server's logs alone."""

from __future__ import annotations

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.inputs.sources import Inputs
from markertrace.analyzers.logs import server_starts
from markertrace.analyzers.receipts.entry import Entry
from markertrace.analyzers.receipts.receipt import Receipt
from markertrace.analyzers.receipts.servers import caveats
from markertrace.analyzers.tokenizer import load_tokenizer
from markertrace.analyzers.verdicts.codes import RECONCILED, UNKNOWN, Code
from markertrace.errors import MarkertraceError
from markertrace.format.times import iso_time
from markertrace.lookup.account import Row, account, when
from markertrace.lookup.excerpt import Excerpt, take_excerpt
from markertrace.lookup.titles import title
from markertrace.terminal import Parser, coloured
from markertrace.text import printable, wrapped

MAX_WIDTH, MIN_WIDTH = 120, 60
_LABEL_WIDTH = 12
_DESCRIPTION = """Say what happened to one request, from the server's logs alone.

    It exits 0 if the request has its verdicts, 1 if it is unknown or not in the logs, and 2 if it cannot run.

    Example:
      markertrace show anon-request-1 --logs examples/demo/logs
"""
#: vLLM's own log lines have this after an id, and neither responses nor records do.
_RANDOM_SUFFIX = re.compile(r"(.+-.+)-[0-9a-f]{8}")


class Answer(NamedTuple):
    lines: list[str]
    exit_code: int


def look_up(request_id: str, logs: Inputs, tokenizer: str | None = None) -> tuple[Excerpt, Receipt]:
    """The receipt's entries are those that `analyze(ids=...)` gives on the whole logs."""
    excerpt = take_excerpt(request_id, logs)
    return excerpt, analyze(logs=excerpt.logs, ids=[request_id], tokenizer=tokenizer)


def show(request_id: str, logs: Inputs, tokenizer: str | None = None) -> Answer:
    request_id = request_id.strip()
    if not request_id:
        raise MarkertraceError("The id is empty. Give a response's id, or the X-Request-Id that was sent.")
    vocabulary = Vocabulary(load_tokenizer(tokenizer))
    excerpt, receipt = look_up(request_id, logs, tokenizer)
    entries = [receipt.entry(number) for number in range(len(receipt))]
    now = datetime.now(UTC)
    if not entries:
        return Answer(_wrapped([*_why_not_found(request_id, excerpt, receipt, now), *excerpt.losses]), 1)

    servers = {server["engine"]: server for server in receipt.head["servers"]}
    lines = []
    for heading, entry in _with_headings(entries, request_id):
        rows = account(entry, servers.get(entry.engine), vocabulary, now)
        lines += [printable(heading), *(line for row in rows for line in _lines_of(row)), ""]
    lines += _wrapped(list(_notes(entries, excerpt, vocabulary)))
    return Answer(lines, 1 if any(entry.status == UNKNOWN for entry in entries) else 0)


def _with_headings(entries: Sequence[Entry], request_id: str) -> Iterator[tuple[str, Entry]]:
    """By choice, prompt and turn. Requests that share one of those come oldest first."""
    titled = [(title(entry.id or "", request_id), entry) for entry in entries]
    titled.sort(key=lambda pair: (len(pair[0]), pair[0], pair[1].time or ""))
    totals, so_far = Counter(heading for heading, _ in titled), Counter[str]()
    for heading, entry in titled:
        so_far[heading] += 1
        twin = f" (request {so_far[heading]} of {totals[heading]} with this id)" if totals[heading] > 1 else ""
        yield heading + twin, entry


def _notes(entries: Sequence[Entry], excerpt: Excerpt, vocabulary: Vocabulary) -> Iterator[str]:
    yield from excerpt.losses
    if any(entry.status != RECONCILED for entry in entries):
        yield "`markertrace analyze --id` reads every line, and may say more about where records were lost."
    if not vocabulary.has_text and any(entry.output for entry in entries):
        yield "Add --tokenizer to see the text around each close."
    yield from caveats(server_starts(excerpt.logs))


def _why_not_found(request_id: str, excerpt: Excerpt, receipt: Receipt, now: datetime) -> Iterator[str]:
    files = "this file" if excerpt.file_count == 1 else f"these {excerpt.file_count} files"
    obstacles = [reason for reason in receipt.head["reasons"] if reason["code"] != Code.NO_MATCHING_TRACE]
    if obstacles:
        yield f"Nothing can be said about {request_id}."
        yield from (f"{reason['code']}: {reason['message']}" for reason in obstacles)
        return
    yield f"No request in {files} has the id {request_id}."
    if excerpt.period:
        first, last = (when(iso_time(seconds), now) for seconds in excerpt.period)
        yield f"The first request there began at {first}, and the last at {last}."
    elif excerpt.has_requests:
        yield "The requests there have no times, as an older markertrace traced them."
    else:
        yield "No request at all was traced there."
    if excerpt.similar:
        yield f"These names hold that id: {', '.join(excerpt.similar)}."
    if suffixed := _RANDOM_SUFFIX.fullmatch(request_id):
        yield f"If it is from vLLM's own log lines, leave out their random suffix: {suffixed[1]}."
    yield (
        "Pass the logs of every replica, and their older files. "
        "A request that was refused, or that came in the last second or two, is in none of them."
    )


def _width() -> int:
    return max(MIN_WIDTH, min(shutil.get_terminal_size((MAX_WIDTH, 0)).columns, MAX_WIDTH))


def _wrap(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    return wrapped(printable(text), _width(), first_indent, indent)


def _wrapped(paragraphs: Sequence[str]) -> list[str]:
    return [line for paragraph in paragraphs for line in _wrap(paragraph)]


def _lines_of(row: Row) -> list[str]:
    indent = " " * _LABEL_WIDTH
    label = f"  {row.label} ".ljust(_LABEL_WIDTH)
    return [*_wrap(row.words, label, indent), *(f"{indent}  {quote}" for quote in row.quotes)]


def main(arguments: Sequence[str]) -> int:
    parser = Parser("markertrace show", _DESCRIPTION, "ID --logs FILE...")
    add = parser.add_argument
    add("id", metavar="ID", help="A response's id, or the X-Request-Id that was sent. Put it before --logs.")
    files = "The server's logs: files, folders, or - for standard input. Required."
    add("--logs", "--startup-logs", nargs="+", action="extend", required=True, metavar="FILE", help=files)
    add("--tokenizer", metavar="PATH", help="A tokenizer.json, its folder or a model's name, to see the text.")
    options = parser.parse_args(arguments)
    answer = show(options.id, options.logs, options.tokenizer)
    print(coloured("\n".join(answer.lines).rstrip("\n")), flush=True)
    return answer.exit_code
