"""Puts a receipt, or each of a bundle's, on one page that has no script and loads nothing."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from markertrace import __version__
from markertrace.bundles.manifest import README, SUMS, member, sha256_of
from markertrace.bundles.verify import Bundle, verify
from markertrace.report import answers, lengths, steps
from markertrace.report.reading import Opened, open_receipt
from markertrace.report.schema import Document, Request
from markertrace.report.spelling import Speller
from markertrace.report.strip import Piece, strip
from markertrace.report.summary import Summary, summarise
from markertrace.text import printable, shorten

MOST_REQUESTS, MOST_RECEIPTS = 40, 20
_LONGEST_TEXT = 1000
_README_LINES = 40


@dataclass(frozen=True)
class Card:
    number: int
    request: Request
    strip: list[Piece] | None
    lanes: list[steps.Lane]


@dataclass(frozen=True)
class Section:
    """One receipt. Several are never added up, as two may judge the same requests."""

    name: str
    added: bool  # to its bundle, after the run
    sha256: str
    document: Document
    answer: answers.Answer
    summary: Summary
    lengths: list[lengths.Row]
    cards: list[Card]


@dataclass(frozen=True)
class Seal:
    """What the page says of a bundle."""

    labels: list[str]
    files: int
    sha256: str
    receipts: int
    readme: list[str]


def render(source: Path, tokenizer: str | None = None) -> bytes:
    """`source` is a receipt, or a bundle's folder."""
    speller, seal = Speller(tokenizer), None
    if source.is_dir():
        bundle = verify(source)
        own = [analysis.receipt for analysis in bundle.analyses]
        names = list(dict.fromkeys([*own, *bundle.with_role("receipt")]))
        seal, shown = _seal(bundle, len(names)), names[:MOST_RECEIPTS]
        sections = [
            _section(open_receipt(member(source, name)), name, name not in own, MOST_REQUESTS // len(shown), speller)
            for name in shown
        ]
    else:
        sections = [_section(open_receipt(source), source.name, False, MOST_REQUESTS, speller)]
    page = _environment().get_template("page.html.jinja")
    return page.render(name=source.absolute().name, sections=sections, seal=seal, speller=speller).encode()


def _seal(bundle: Bundle, receipts: int) -> Seal:
    has_readme = any(entry.path == README for entry in bundle.files)
    readme = bundle.read(README).decode(errors="replace").splitlines()[:_README_LINES] if has_readme else []
    return Seal(bundle.labels, len(bundle.files), sha256_of(bundle.folder / SUMS), receipts, readme)


def _section(receipt: Opened, name: str, added: bool, room: int, speller: Speller) -> Section:
    summary = summarise(receipt.requests(), room)
    cards = [_card(receipt, number, speller) for number in summary.shown]
    answer = answers.answer(receipt.document, summary, cards[0].request if summary.requests == 1 else None)
    return Section(name, added, receipt.sha256, receipt.document, answer, summary, lengths.rows(summary.lengths), cards)


def _card(receipt: Opened, number: int, speller: Speller) -> Card:
    request = receipt.request(number)
    output = receipt.output(request, number)
    if output is None:
        return Card(number, request, None, [])
    return Card(number, request, strip(request, output, speller), steps.lanes(output))


def _inert(value: object) -> object:
    """Escaping stops HTML. This stops terminal escapes, reversed text and endless text, in every value shown."""
    if isinstance(value, Markup | int | float):
        return value
    return printable(shorten(str(value), _LONGEST_TEXT))


def _evidence(text: msgspec.Raw) -> str:
    return shorten(bytes(text).decode(errors="replace"), 300)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        count=answers.count,
        share=answers.share,
        probability=answers.probability,
        measures=answers.measures,
        number="{:,}".format,
        shorten=shorten,
        evidence=_evidence,
    )
    environment.globals.update(
        version=__version__,
        BUDGET_PERCENT=lengths.BUDGET_PERCENT,
        MOST_LANES=steps.MOST_LANES,
        MOST_ROWS=steps.MOST_ROWS,
    )
    return environment
