"""Say whether each reasoning close was forced by the thinking budget or sampled by the model.

From a checkout, this runs with nothing installed: python3 analyzers/analyze.py --help
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence

if not __package__:
    # Run as a script. The checkout's own code is used, even where another copy is installed or symlinks were lost.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    __import__("markertrace").__path__.append(sys.path[0])

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.findings.finding import CODES, NEED_A_RESPONSE, NEED_A_TRACE, NEED_THE_REQUEST
from markertrace.analyzers.findings.vocabulary import FAMILIES
from markertrace.analyzers.receipts.receipt import Receipt
from markertrace.analyzers.receipts.table import render_receipt
from markertrace.analyzers.verdicts.codes import RECONCILED, UNKNOWN, Code
from markertrace.errors import MarkertraceError
from markertrace.exits import exit_code_of
from markertrace.files import require_new, write_new

_EXITS = (
    "Exit 0: reconciled. Exit 1: unknown, or a --fail-on finding; the receipt is still written. Exit 2: cannot run."
)


def _parser(prog: str | None) -> argparse.ArgumentParser:
    summary = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(prog=prog, description=summary, epilog=_EXITS, allow_abbrev=False)
    files = {
        "--logs": "the server's logs: files, folders, or - for standard input; without any, findings only",
        "--response": "API responses; without any, every request in the logs is judged",
        "--startup-logs": "logs that hold the selftest receipts, if --logs does not",
        "--request": "the request bodies, in the responses' order, for findings about their fields",
    }
    for flag, text in files.items():
        parser.add_argument(flag, nargs="+", action="extend", metavar="F", help=text)
    add = parser.add_argument
    add("--id", nargs="+", action="extend", metavar="ID", help="only the requests with these response or request ids")
    add("--since", metavar="T", help="only the requests from then on: an age such as 1h or 30m, or an ISO time")
    add("--until", metavar="T", help="only the requests up to then")
    add(
        "--rules",
        metavar="R",
        help="exact or stop-aware, or a version such as stop-aware/1 (default: by the trace's format)",
    )
    add("--planned-rules", metavar="R", help="the rules that a plan froze; any others make a re-analysis")
    add("--ranks", nargs="+", metavar="N", help="for marker-trace/v1: a count, or a list such as 0,1 (default: 0,1)")
    add("--tokenizer", metavar="T", help="a tokenizer.json, its folder or a model's name, for findings about text")
    add("--family", choices=FAMILIES, metavar="NAME", help=f"the model's family: {', '.join(FAMILIES)}")
    add("--fail-on", nargs="+", action="extend", metavar="CODE", help="exit 1 if any request has this finding")
    add("--output", metavar="F", help="write the receipt, or the rows, to this new file")
    add("--format", choices=("table", "json", "jsonl"), default="table", help="jsonl gives a row for each request")
    add("--json", action="store_const", dest="format", const="json", help="print the receipt in place of the table")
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


def _check_flags(options: argparse.Namespace, fail_on: list[str]) -> None:
    needs = {"request": NEED_THE_REQUEST, "response": NEED_A_RESPONSE, "logs": NEED_A_TRACE}
    for code in fail_on:
        if lacking := [f"--{flag}" for flag, codes in needs.items() if code in codes and not getattr(options, flag)]:
            raise MarkertraceError(f"--fail-on {code} could never fail without {' and '.join(lacking)}. Add that.")
    if options.request and not options.response:
        raise MarkertraceError("--request is matched to responses by order. Add --response.")
    if options.output:
        require_new(options.output)


def _analyze(options: argparse.Namespace) -> Receipt:
    progress = _ProgressLine()
    try:
        return analyze(
            logs=options.logs,
            responses=options.response,
            startup_logs=options.startup_logs or (),
            requests=options.request or (),
            rules=options.rules,
            planned_rules=options.planned_rules,
            ranks=_ranks(options.ranks),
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
        sys.stdout.buffer.write(f"{render_receipt(receipt)}\n".encode(sys.stdout.encoding, "backslashreplace"))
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
    _check_flags(options, fail_on)
    receipt = _analyze(options)
    _write(receipt, options)
    if found := [code for code in fail_on if code in receipt.head["summary"]["findings"]]:
        print(f"markertrace: failing on the finding {', '.join(found)}", file=sys.stderr)
        return 1
    return 1 if _has_failed(receipt, bool(options.response)) else 0


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    return exit_code_of(lambda: _run(_parser(prog).parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
