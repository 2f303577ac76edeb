"""Puts a receipt, or each of a bundle's, on one page that has no script and loads nothing."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import jinja2

from markertrace.analyzers.receipts.entry import Entry, Output
from markertrace.analyzers.receipts.no_trace import describe_hint
from markertrace.bundles.layout import README, SUMS, Role
from markertrace.bundles.manifest import member
from markertrace.bundles.verify import Bundle, verify
from markertrace.files import sha256_of
from markertrace.format.masking import HIDDEN
from markertrace.report import answers, lengths, steps
from markertrace.report.frame import new_environment
from markertrace.report.outcomes import is_unfinished, outcome_of
from markertrace.report.reading import OpenedReceipt, open_receipt
from markertrace.report.schema import ReceiptDocument
from markertrace.report.strip import StripPiece, strip
from markertrace.report.summary import Summary, summarise
from markertrace.report.token_text import HIDDEN_TEXT, TokenText

MAX_REQUESTS = 40
MAX_RECEIPTS = 20
MAX_README_LINES = 40


@dataclass(frozen=True)
class Card:
    """One request that the page shows in full."""

    number: int
    request: Entry
    output: Output | None
    strip: list[StripPiece] | None
    lanes: list[steps.Lane]


@dataclass(frozen=True)
class Section:
    """One receipt. Several are never added up, as two may judge the same requests."""

    name: str
    added: bool  # to its bundle, after the run
    sha256: str
    document: ReceiptDocument
    answer: answers.Answer
    summary: Summary
    lengths: list[lengths.BudgetRow]
    cards: list[Card]


@dataclass(frozen=True)
class SealFacts:
    """What the page says of a bundle."""

    labels: list[str]
    files: int
    sha256: str
    receipts: int
    readme: list[str]


def render(source: Path, tokenizer: str | None = None) -> bytes:
    """`source` is a receipt, or a bundle's folder."""
    token_text = TokenText(tokenizer)
    seal = None
    if source.is_dir():
        bundle = verify(source)
        seal = _seal(bundle)
        sections = _bundle_sections(bundle, token_text)
    else:
        sections = [_section(open_receipt(source), source.name, token_text, room=MAX_REQUESTS, added=False)]
    page = _environment().get_template("page.html.jinja")
    return page.render(name=source.absolute().name, sections=sections, seal=seal, token_text=token_text).encode()


def _receipt_names(bundle: Bundle) -> list[str]:
    """The run's own first, then those that were added."""
    names = [analysis.receipt for analysis in bundle.analyses] + bundle.with_role(Role.RECEIPT)
    return list(dict.fromkeys(names))


def _seal(bundle: Bundle) -> SealFacts:
    readme = []
    if any(file.path == README for file in bundle.files):
        readme = bundle.read(README).decode(errors="replace").splitlines()[:MAX_README_LINES]
    receipts = len(_receipt_names(bundle))
    return SealFacts(bundle.labels, len(bundle.files), sha256_of(bundle.folder / SUMS), receipts, readme)


def _bundle_sections(bundle: Bundle, token_text: TokenText) -> list[Section]:
    names = _receipt_names(bundle)[:MAX_RECEIPTS]
    from_the_run = {analysis.receipt for analysis in bundle.analyses}
    sections = []
    for name in names:
        receipt = open_receipt(member(bundle.folder, name))
        room = MAX_REQUESTS // len(names)
        sections.append(_section(receipt, name, token_text, room=room, added=name not in from_the_run))
    return sections


def _section(receipt: OpenedReceipt, name: str, token_text: TokenText, *, room: int, added: bool) -> Section:
    summary = summarise(receipt.requests(), room)
    cards = [_card(receipt, number, token_text) for number in summary.shown]
    only_request = cards[0].request if summary.requests == 1 else None
    answer = answers.answer(receipt.document, summary, only_request)
    return Section(name, added, receipt.sha256, receipt.document, answer, summary, lengths.rows(summary.lengths), cards)


def _card(receipt: OpenedReceipt, number: int, token_text: TokenText) -> Card:
    request = receipt.request(number)
    output = receipt.output(request, number)
    if output is None:
        return Card(number, request, None, None, [])
    return Card(number, request, output, strip(request, output, token_text), steps.lanes(output))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = new_environment()
    environment.filters.update(
        share=answers.share,
        probability=answers.probability,
        measures=answers.measures,
        outcome=outcome_of,
        hint=describe_hint,
    )
    environment.tests.update(unfinished=is_unfinished)
    environment.globals.update(
        BUDGET_PERCENT=lengths.BUDGET_PERCENT,
        HIDDEN=HIDDEN,
        HIDDEN_TEXT=HIDDEN_TEXT,
        MAX_LANES=steps.MAX_LANES,
        MAX_ROWS=steps.MAX_ROWS,
    )
    return environment
