"""Load, then join, then judge."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from markertrace import source as own_source
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.analyzers.inputs import sources
from markertrace.analyzers.inputs.bodies import Body, read_bodies
from markertrace.analyzers.inputs.sources import Inputs, OnChunk, Source
from markertrace.analyzers.judging import Judge, Outcome
from markertrace.analyzers.model import Reason
from markertrace.analyzers.receipts import entries
from markertrace.analyzers.receipts.receipt import NOT_RECONCILED, SCHEMA, Receipt, caveats, describe_server, encode
from markertrace.analyzers.responses.requests import read_requests
from markertrace.analyzers.traces.index import Logs, read_in_turn
from markertrace.analyzers.verdicts import rules as rule_sets
from markertrace.errors import MarkertraceError
from markertrace.format.anvil import ANVIL
from markertrace.format.records import NATIVE

if TYPE_CHECKING:
    from markertrace.analyzers.traces.anvil import V1Traces
    from markertrace.analyzers.traces.match import NativeTraces

__all__ = ["analyze", "analyzer_sha256"]

#: From here on, orjson, temporary files and more processes repay their start-up.
LARGE_BYTES = 4 << 20
_TURN_ON = "Serve with `markertrace serve` or MARKERTRACE=1, and pass the workers' standard output or MARKERTRACE_DIR."


def analyzer_sha256() -> str:
    """Identifies this build of the analyzer."""
    return own_source.sha256_of(own_source.analyzer_files())


def analyze(
    *,
    logs: Inputs,
    responses: Inputs | None = None,
    startup_logs: Inputs = (),
    requests: Inputs = (),
    rules: str | None = None,
    planned_rules: str | None = None,
    ranks: Sequence[int] | None = None,
    tokenizer: str | None = None,
    family: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Receipt:
    """Judge `responses` against `logs`. With `responses=None`, summarise the traces alone, as not reconciled.

    Bad evidence gives an unknown receipt. MarkertraceError means that the call itself cannot run.
    `progress` is called with the bytes read so far and their total.
    """
    chosen, planned = (rule_sets.resolve(name) if name else None for name in (rules, planned_rules))
    listed = [sources.expand(paths) for paths in (logs, startup_logs, () if responses is None else responses, requests)]
    worker_files, startup_files, response_files, request_files = listed
    if sum(source.is_stdin for files in listed for source in files) > 1:
        raise MarkertraceError("Standard input can stand for only one file. Save the other first.")
    vocabulary = Vocabulary(tokenizer, family)
    size = sum(LARGE_BYTES if source.size is None else source.size for files in listed for source in files)
    large = size >= LARGE_BYTES or any(source.path.endswith(".gz") for source in worker_files)
    tick = _ticker(progress, size)
    asked, request_hashes, unusable = read_requests(request_files)

    found, logs_hash, startup_hash = _read_logs(worker_files, startup_files, large, tick)
    traces = _traces(found, ranks)
    vocabulary.check(traces.starts)
    usual = planned or rule_sets.default_for(traces.format)
    # Without a response there is no exact one to compare with.
    rule_set = rule_sets.STOP_AWARE_1 if responses is None else chosen or usual
    blocked = _blocking_reason(found)
    judge, receipt = Judge(traces, rule_set, vocabulary, asked, blocked), Receipt()
    reasons = [blocked] if blocked else []
    response_hashes: list[str | None] = []
    if responses is not None:
        bodies = _bodies(response_files, response_hashes, tick)
        _judge_responses(judge, traces, bodies, receipt, in_parallel=large and traces.format == NATIVE and not asked)
        reasons += filter(None, [unusable, judge.request_mismatch()])
        if not response_files:
            reasons.append(
                Reason("no_response", "no response file was found. Pass a file, or a folder that holds some.")
            )
    elif not blocked:
        for entry in judge.without_responses():
            receipt.add(entry)
        if not receipt:
            failures = [reason for start in traces.starts for reason in start.reasons]
            reasons.append(failures[0] if failures else Reason("no_trace", "the logs hold a start-up, but no request."))

    summary = receipt.summary()
    status = entries.UNKNOWN if reasons or summary["requests"][entries.UNKNOWN] else entries.RECONCILED
    reanalysis = responses is not None and rule_set is not usual
    notes = caveats(traces.starts)
    if reanalysis:
        notes.insert(0, f"This is a re-analysis under {rule_set.name}. The rules for this evidence are {usual.name}.")
    if responses is None:
        status = entries.UNKNOWN if reasons else NOT_RECONCILED
        notes.insert(0, "NOT RECONCILED: this is the workers' word alone. Pass --response to check what clients got.")
    receipt.head = {
        "schema": SCHEMA,
        "status": status,
        "rules": rule_set.name,
        "reanalysis": reanalysis,
        "analyzer_sha256": analyzer_sha256(),
        "logs_sha256": logs_hash,
        "startup_logs_sha256": startup_hash if startup_files else None,
        "response_sha256": response_hashes,
        "request_sha256": request_hashes,
        "reasons": [reason._asdict() for reason in reasons],
        "notes": notes,
        "summary": summary,
        "servers": [describe_server(start) for start in traces.starts],
    }
    return receipt


def _ticker(progress: Callable[[int, int], object] | None, total: int) -> OnChunk:
    done = 0

    def tick(chunk: bytes) -> None:
        nonlocal done
        done += len(chunk)
        if progress:
            progress(done, max(total, done))

    return tick


def _read_logs(
    worker: list[Source], startup: list[Source], large: bool, tick: OnChunk
) -> tuple[Logs, str | None, str | None]:
    found = Logs()
    startup_hash = read_in_turn(found, startup, tick)
    found.settle()
    found.untraced.clear()
    if large:
        from markertrace.analyzers.parallel import read_large_logs

        return found, read_large_logs(found, worker, tick), startup_hash
    logs_hash = read_in_turn(found, worker, tick)
    found.settle()
    return found, logs_hash, startup_hash


def _traces(found: Logs, ranks: Sequence[int] | None) -> NativeTraces | V1Traces:
    if found.v1 and not found.requests:
        from markertrace.analyzers.traces.anvil import V1Traces

        return V1Traces(found, ranks)
    from markertrace.analyzers.traces.match import NativeTraces

    return NativeTraces(found)


def _blocking_reason(found: Logs) -> Reason | None:
    """What keeps every request from being judged."""
    if found.limits:
        return found.limits[0]
    if found.requests and any(line.kind == "step" for line in found.v1):
        return Reason(
            "mixed_formats", f"the logs hold both {NATIVE} and {ANVIL} requests. Analyze each server's log alone."
        )
    if found.processes or (found.v1 and not (found.untraced and all(line.kind == "gpu_selftest" for line in found.v1))):
        return None
    if found.newer_format:
        return Reason("unsupported_format", found.newer_format)
    held = "; ".join(found.untraced) or ("every trace line is damaged" if found.damaged else "no file was found")
    return Reason("no_trace", f"the logs hold no trace: {held}.{found.why_lost()} {_TURN_ON}")


def _bodies(files: list[Source], hashes: list[str | None], tick: OnChunk) -> Iterator[Body]:
    for source in files:
        digest, whole = hashlib.sha256(), True
        for body in read_bodies(source, lambda chunk: (digest.update(chunk), tick(chunk))):  # type: ignore[func-returns-value]  # noqa: B023
            whole = not (body.problem and body.problem.code == "past_limit")
            yield body
        hashes.append(digest.hexdigest() if whole else None)


def _judge_responses(
    judge: Judge, traces: NativeTraces | V1Traces, bodies: Iterator[Body], receipt: Receipt, in_parallel: bool
) -> None:
    outcomes: Iterator[Outcome] = (o for number, body in enumerate(bodies) for o in judge.bodies([body], number))
    if in_parallel:
        from markertrace.analyzers.parallel import judge_in_batches

        outcomes = judge_in_batches(judge, bodies)
    claims: dict[str, int] = {}
    doubted: dict[int, Reason] = {}
    for number, (entry, claim) in enumerate(outcomes):
        receipt.add(entry)
        if claim and (first := claims.setdefault(claim, number)) != number:
            message = "two responses fit its one traced request. Pass each response once, with an id of its own."
            doubted[first] = doubted[number] = Reason("ambiguous_request", message)
    doubted |= {claims[name]: reason for name, reason in traces.doubts() if name in claims}
    for number, reason in doubted.items():
        receipt.replace(number, encode(entries.withdrawn(receipt.entry(number), reason)))
