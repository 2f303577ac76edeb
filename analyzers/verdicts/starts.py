"""Rules about a server's start, in our format: every rank passed its gates, on one build."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from markertrace.analyzers.facts.flaws import Flaw, FlawKind
from markertrace.analyzers.facts.native import ProcessRecords
from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.analyzers.verdicts.ruleset import RuleSet, all_reasons, first_reason
from markertrace.format.header import CPU, CUDA, FAILED, PASSED, ROCM, WAIVED, Header
from markertrace.format.records import NATIVE

_SAME_BUILD = ("sources", "patches", "unlisted")
_SAME_SERVER = ("markers", "ranks", "topology", "shaping")


def judge_start(rule_set: RuleSet, processes: Sequence[ProcessRecords], signs_of_loss: str) -> ServerStart:
    """`processes` are those of one engine, by rank."""
    headers: dict[int, Header] = {}
    reasons = []
    for process in processes:
        reason = first_reason(rule_set.process, process)
        if reason is None:
            headers[process.rank] = _header_of(process)
        elif reason.code == Code.MISSING_HEADER:
            reasons.append(Reason(reason.code, reason.message + signs_of_loss))
        else:
            reasons.append(reason)
    # A failed gate stops the other ranks before they write their headers, so it is the cause of all else.
    reasons = [reason for reason in reasons if reason.code == Code.SELFTEST_FAILED] or reasons

    engine = processes[0].engine
    if not headers:
        return ServerStart(
            format=NATIVE, engine=engine, ranks=(), markers=None, selftest_device=None, headers={}, reasons=reasons[:1]
        )
    first = next(iter(headers.values()))
    start = ServerStart(
        format=NATIVE,
        engine=engine,
        ranks=range(first.ranks),
        markers=first.markers,
        selftest_device=_selftest_device(headers.values()),
        headers=headers,
        reasons=reasons,
        signs_of_loss=signs_of_loss + describe_drops(processes),
    )
    return replace(start, reasons=reasons + all_reasons(rule_set.start, start))


def _selftest_device(headers: Iterable[Header]) -> str:
    """A GPU is named only if every rank ran its gates on one."""
    devices = {header.selftest.device for header in headers}
    return next((gpu for gpu in (CUDA, ROCM) if devices == {gpu}), CPU)


def describe_drops(processes: Sequence[ProcessRecords]) -> str:
    """A sentence about a tracer that says it dropped records, if there is one."""
    for process in reversed(processes):
        if process.dropped:
            dropped = f"{process.dropped.requests} requests and {process.dropped.lines} lines"
            return f" Rank {process.rank}'s tracer dropped {dropped}, as its output was slow or full."
    return ""


def rank_has_one_process(process: ProcessRecords) -> Reason | None:
    if process.repeats_a_rank:
        return Reason(Code.CONFLICTING_RECORDS, f"two processes claim to be rank {process.rank}")
    return None


def process_records_are_readable(process: ProcessRecords) -> Reason | None:
    """A gap is no fault in itself, as the header is repeated and holds the selftest's result."""
    for flaw in process.flaws:
        if flaw.kind != FlawKind.GAP:
            return _unreadable(process, flaw)
    return None


def no_selftest_failed(process: ProcessRecords) -> Reason | None:
    for selftest in process.selftests:
        if selftest.status != PASSED:
            cause = selftest.failure or "see its receipt"
            return Reason(Code.SELFTEST_FAILED, f"rank {process.rank} failed its selftest: {cause[:400]}")
    return None


def rank_has_one_header(process: ProcessRecords) -> Reason | None:
    match process.headers:
        case []:
            advice = "Add the start of the log with --startup-logs, or keep the lines of kind header."
            return Reason(Code.MISSING_HEADER, f"the logs hold no whole header from rank {process.rank}. {advice}")
        case [Header()]:
            return None
        case [Flaw() as flaw]:
            return _unreadable(process, flaw)
    return Reason(Code.CONFLICTING_RECORDS, f"rank {process.rank} has two different headers")


def gates_passed(process: ProcessRecords) -> Reason | None:
    """Verdicts rest on the marker gate, so only the sampling gate may be waived."""
    selftest = _header_of(process).selftest
    if selftest.status == FAILED or FAILED in selftest.gates.values():
        return Reason(Code.SELFTEST_FAILED, f"rank {process.rank}'s header says that its selftest failed")
    marker_passed = selftest.gates.get("marker") == PASSED
    sampling_allowed = selftest.gates.get("sampling") in (PASSED, WAIVED)
    if selftest.status == PASSED and marker_passed and sampling_allowed:
        return None
    return Reason(Code.MISSING_SELFTEST, f"rank {process.rank} has no receipt for passed gates")


def gates_ran_on_this_device_and_code(process: ProcessRecords) -> Reason | None:
    header = _header_of(process)
    same_device = header.selftest.device == header.device["type"]
    same_device &= all(selftest.device == header.device for selftest in process.selftests)
    stated_hashes = [header.selftest.sources_sha256, *(selftest.sources_sha256 for selftest in process.selftests)]
    same_code = all(stated == header.build.sources_sha256 for stated in stated_hashes)
    if same_device and same_code:
        return None
    return Reason(Code.SELFTEST_MISMATCH, f"rank {process.rank}'s receipt is for another device or other source files")


def every_rank_has_a_header(start: ServerStart) -> Reason | None:
    missing = [rank for rank in start.ranks if rank not in start.headers]
    if start.reasons or not missing:  # a rank that broke a rule has been named already
        return None
    message = f"the logs hold nothing from rank {missing[0]} of {len(start.ranks)}. Pass every rank's log."
    return Reason(Code.MISSING_RANK, message + start.signs_of_loss)


def headers_agree(start: ServerStart) -> Reason | None:
    (first_rank, first), *others = start.headers.items()
    for rank, header in others:
        pair = f"ranks {first_rank} and {rank}"
        if differing := _differing_fields(first.build, header.build, _SAME_BUILD):
            files = sorted({name for name, _ in header.build.sources.items() ^ first.build.sources.items()})
            message = f"{pair} ran different code: {', '.join(files or differing)}. Serve every rank from one image."
            return Reason(Code.BUILDS_DIFFER, message)
        if differing := _differing_fields(first, header, _SAME_SERVER):
            return Reason(Code.RANKS_DISAGREE, f"the headers of {pair} differ in {differing[0]}")
    return None


def _differing_fields(one: object, other: object, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(one, name) != getattr(other, name)]


def _header_of(process: ProcessRecords) -> Header:
    (header,) = process.headers
    assert isinstance(header, Header), "rank_has_one_header comes first"
    return header


def _unreadable(process: ProcessRecords, flaw: Flaw) -> Reason:
    code = Code.CONFLICTING_RECORDS if flaw.kind == FlawKind.CONFLICT else Code.MALFORMED_RECORD
    return Reason(code, f"rank {process.rank}'s header or receipt {flaw.description}")
