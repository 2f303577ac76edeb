"""Say whether each reasoning close was forced by the thinking budget or sampled by the model.

From a checkout, this runs with nothing installed: python3 analyzers/analyze.py --help
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:
    # Run as a script. The checkout's own code is used, even where another copy is installed or symlinks were lost.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    __import__("markertrace").__path__.append(sys.path[0])

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.bundle import sealed_arguments
from markertrace.analyzers.findings.finding import CODES, NEED_A_RESPONSE, NEED_A_TRACE, NEED_THE_REQUEST
from markertrace.analyzers.findings.vocabulary import FAMILIES
from markertrace.analyzers.receipts.receipt import Receipt
from markertrace.analyzers.receipts.table import render_receipt
from markertrace.analyzers.verdicts.codes import RECONCILED, UNKNOWN, Code
from markertrace.errors import MarkertraceError
from markertrace.exits import exit_code_of
from markertrace.files import require_new, write_new
from markertrace.terminal import OUTPUT_FLAGS, Parser, coloured

_DESCRIPTION = """Say whether the thinking budget forced each close of the reasoning, or the model wrote it.

    It exits 1 if the trace does not confirm every response, if all is unknown, or for a --fail-on finding.
    It exits 2 if it cannot run.

    Example:
      markertrace analyze examples/demo
      markertrace analyze --logs server.log --response response.json --output receipt.json
"""
_FILE_FLAGS = {
    "--logs": "The server's logs: files, folders, or - for standard input. Without any, you get findings only.",
    "--response": "API responses. Without any, every request in the logs is judged.",
    "--request": "The request bodies, in the responses' order, for findings about their fields.",
    "--startup-logs": "Logs that hold the selftest's receipts, if --logs does not.",
}


def _parser(prog: str | None) -> Parser:
    parser = Parser(prog, _DESCRIPTION, "[BUNDLE]")
    add = parser.add_argument
    add("bundle", nargs="?", type=Path, metavar="BUNDLE", help="A bundle's folder, in place of logs and responses.")
    for flag, text in _FILE_FLAGS.items():
        add(flag, nargs="+", action="extend", metavar="FILE", help=text)
    add("--id", nargs="+", action="extend", metavar="ID", help="Only the requests with these response or request ids.")
    add("--since", metavar="TIME", help="Only the requests from then on: an age such as 1h or 30m, or an ISO time.")
    add("--until", metavar="TIME", help="Only the requests up to then.")
    add("--tokenizer", metavar="PATH", help="A tokenizer.json, its folder or a model's name, for findings about text.")
    add("--family", choices=FAMILIES, metavar="NAME", help=f"The model's family: {', '.join(FAMILIES)}.")
    add("--fail-on", nargs="+", action="extend", metavar="CODE", help="Exit 1 if any request has this finding.")
    add(*OUTPUT_FLAGS, metavar="FILE", help="Write the receipt, or the rows, to this new file.")
    add("--format", choices=("table", "json", "jsonl"), default="table", help="jsonl gives a row for each request.")
    add("--json", action="store_const", dest="format", const="json", help="Print the receipt in place of the table.")
    add("--rules", metavar="NAME", help="exact, stop-aware, or a version such as stop-aware/1. Default: the format's.")
    add("--planned-rules", metavar="NAME", help="The rules that a plan froze. Any others make a re-analysis.")
    add("--ranks", nargs="+", metavar="N", help="For marker-trace/v1: a count, or a list such as 0,1. Default: 0,1.")
    return parser


def _ranks(words: list[str] | None) -> list[int] | None:
    if not words:
        return None
    parts = ",".join(words).split(",")
    if not all(part.isascii() and part.isdigit() and len(part) < 5 for part in parts):
        raise MarkertraceError(f"--ranks is {' '.join(words)!r}. Give a count such as 4, or a list such as 0,1.")
    numbers = sorted({int(part) for part in parts})
    is_a_count = len(parts) == 1 and numbers != [0]
    return list(range(numbers[0])) if is_a_count else numbers


def _finding_codes(words: list[str] | None) -> list[str]:
    codes = ",".join(words).split(",") if words else []
    if unknown := [code for code in codes if code not in CODES]:
        raise MarkertraceError(f"There is no finding {unknown[0]!r}. --fail-on takes: {', '.join(CODES)}.")
    return codes


class _ProgressLine:
    """One line on a terminal, once the work has taken long enough to need it."""

    def __init__(self) -> None:
        self._due, self._shown = time.monotonic() + 0.5, False

    def show(self, done: int, total: int) -> None:
        if time.monotonic() > self._due:
            self._due, self._shown = time.monotonic() + 0.1, True
            print(f"\rRead {done >> 20} of {total >> 20} MiB", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _evidence(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `analyze` that say what to read, and under which rules."""
    files = {
        "logs": options.logs,
        "responses": options.response,
        "startup_logs": options.startup_logs,
        "requests": options.request,
    }
    rules = {"rules": options.rules, "planned_rules": options.planned_rules, "ranks": _ranks(options.ranks)}
    given = {name: value for name, value in (files | rules).items() if value is not None}
    if options.bundle is None:
        return given
    if any(files.values()):
        raise MarkertraceError(f"{options.bundle} follows no flag. Give a bundle, or --logs and --response, not both.")
    return sealed_arguments(options.bundle) | given


def _check_flags(options: argparse.Namespace, evidence: dict[str, Any], fail_on: list[str]) -> None:
    needs = {
        "--request": ("requests", NEED_THE_REQUEST),
        "--response": ("responses", NEED_A_RESPONSE),
        "--logs": ("logs", NEED_A_TRACE),
    }
    for code in fail_on:
        if lacking := [flag for flag, (name, codes) in needs.items() if code in codes and name not in evidence]:
            raise MarkertraceError(f"--fail-on {code} could never fail without {' and '.join(lacking)}. Add that.")
    if options.request and not options.response:
        raise MarkertraceError("--request is matched to responses by order. Add --response.")
    if options.output:
        require_new(options.output)


def _analyze(options: argparse.Namespace, evidence: dict[str, Any]) -> Receipt:
    progress = _ProgressLine()
    try:
        return analyze(
            **evidence,
            tokenizer=options.tokenizer,
            family=options.family,
            ids=options.id,
            since=options.since,
            until=options.until,
            progress=progress.show if sys.stderr.isatty() else None,
        )
    finally:
        progress.clear()


def _write(receipt: Receipt, options: argparse.Namespace) -> None:
    content = receipt.rows if options.format == "jsonl" else receipt.chunks
    if options.output:
        write_new(options.output, content())
    rows_went_to_a_file = options.format == "jsonl" and options.output
    if options.format == "table" or rows_went_to_a_file:
        table = coloured(render_receipt(receipt))
        sys.stdout.buffer.write(f"{table}\n".encode(sys.stdout.encoding, "backslashreplace"))
    else:
        sys.stdout.buffer.writelines(content())
    sys.stdout.flush()


def _has_failed(receipt: Receipt, has_responses: bool) -> bool:
    """A log alone always has a few requests in flight or cut by rotation, and that is no failure."""
    if has_responses:
        return receipt.status != RECONCILED
    summary = receipt.head["summary"]
    all_are_unknown = summary["requests"][UNKNOWN] == len(receipt)
    return receipt.status == UNKNOWN or all_are_unknown or Code.SELFTEST_FAILED in summary["reasons"]


def _run(options: argparse.Namespace) -> int:
    fail_on = _finding_codes(options.fail_on)
    evidence = _evidence(options)
    _check_flags(options, evidence, fail_on)
    receipt = _analyze(options, evidence)
    _write(receipt, options)
    if found := [code for code in fail_on if code in receipt.head["summary"]["findings"]]:
        print(f"markertrace: failing on the finding {', '.join(found)}", file=sys.stderr)
        return 1
    return 1 if _has_failed(receipt, "responses" in evidence) else 0


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return exit_code_of(lambda: _run(_parser(prog).parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
