"""Stores the cases that are listed here and not yet stored: python -m tests.corpus.recipes

A stored case is never written again, so read each new expected.json before you commit it. A new rule set gets its own
copies, under new names. The cases that no recipe makes are the faults that were reported as they stand.
"""

import gzip
import json
from dataclasses import dataclass, replace

from markertrace.format import records
from markertrace.format.anvil import ANVIL, ANVIL_SENTINEL
from markertrace.format.header import sources_digest
from tests.corpus.cases import CASES, EXPECTED, judged
from tests.traces import Evidence, compact, traced

RULE_SETS = ("exact/1", "stop-aware/1")
FORCED, SAMPLED = "r X! $", "r X $"


@dataclass(frozen=True)
class Case:
    evidence: Evidence
    ranks: int = 1
    with_responses: bool = True
    requests: bytes | None = None
    zipped_padding: int = 0  # bytes of a second log, which is gzipped


def one(output=FORCED, anvil=False, **details):
    """On one rank and with a budget of 1, to keep the files small."""
    return traced(output, anvil, **{"ranks": 1, "budget": 1} | details)


def two(output=FORCED, anvil=False, **details):
    return one(output, anvil, ranks=2, **details)


def with_choice(evidence, **fields):
    return evidence.with_response(lambda response: response["choices"][0].update(fields))


def with_lines(evidence, *lines):
    return replace(evidence, lines=[*evidence.lines, *lines])


def answering(evidence, other):
    return replace(evidence, responses=other.responses)


def anonymous(evidence):
    return replace(evidence, responses=evidence.responses[:1]).with_response(lambda response: response.pop("id"))


def mixed_ranks(first, second):
    return with_lines(first.without(rank=1), *second.without(rank=0).lines)


def native_record(kind, piece, body):
    return records.Record("0123abcd.0.aaaaaa", 0, kind, "chatcmpl-1", 1, piece, compact(body)).line()


def anvil_line(**fields):
    return ANVIL_SENTINEL + compact({"schema": ANVIL} | fields) + b"\n"


def unhonoured(anvil, **details):
    """A sampled close, and then one on a row where the budget stored another token."""
    evidence = one("X O r X! $", anvil, **details)
    if not anvil:
        return evidence.edited(lambda stores: stores[0].__setitem__(4, 3), kind="stores")

    def store_another(step):
        step["force_rows"][0][2] = step["committed"][0]["stored_token"] = 3
        step["committed"][0]["marker_matches_store"] = False
        step["marker_logits_after"] = step["marker_logits_before"]

    return evidence.edited(store_another, step=4)


def in_either_format(anvil):
    healthy, pair = one(FORCED, anvil), two(FORCED, anvil)
    with_tail = one("r X! $ r", anvil)
    request = compact({"messages": [], "thinking_token_budget": 1}) + b"\n"
    return {
        "forced": healthy,
        "sampled": one(SAMPLED, anvil, budget=9),
        "forced-then-sampled": Case(two("r X! X $", anvil), ranks=2),
        "no-close": one("r r", anvil, budget=None),
        "force-lost": one("r 0! X! $", anvil),
        "store-not-honoured": unhonoured(anvil),
        "tail": with_tail,
        "forced-only-in-the-tail": one("X $ O r X!", anvil),
        "stop-string": with_choice(one("r X! a $", anvil), token_ids=[1, 101, 2], stop_reason="a"),
        "cap": one("r X! a a", anvil, max_tokens=3),
        "past-a-stop-token": with_choice(with_tail, token_ids=[1, 101, 9, 1], finish_reason="abort"),
        "past-the-cap": with_choice(one("r X! a", anvil, max_tokens=2), token_ids=[1, 101, 2], finish_reason="abort"),
        "unexplained-ending": with_choice(healthy, finish_reason="error"),
        "other-tokens": answering(healthy, one("a X $")),
        "more-tokens": answering(one("r X!", anvil), healthy),
        "other-prompt-length": answering(healthy, one(prompt="O r")),
        "other-prompt-markers": answering(healthy, one(prompt="r")),
        "no-such-request": healthy + replace(one(id="other"), lines=[]),
        "unobserved-row": one(SAMPLED, anvil, quiet="N"),
        "rank-lost": Case(pair.without(rank=1), ranks=2),
        "ranks-disagree": Case(mixed_ranks(pair, two(SAMPLED, anvil)), ranks=2),
        "ranks-have-other-settings": Case(mixed_ranks(pair, two(FORCED, anvil, max_tokens=7)), ranks=2),
        "log-given-twice": with_lines(healthy, *healthy.lines),
        "conflicting-records": with_lines(healthy, *one(SAMPLED, anvil).lines[1:]),
        "log-past-the-limit": Case(healthy, zipped_padding=65 << 20),
        "no-response-file": replace(healthy, responses=[]),
        "request-given-as-response": replace(healthy, responses=[{"messages": []}]),
        "refused": replace(healthy, responses=[{"error": {"message": "The prompt is too long."}}]),
        "response-of-another-api": replace(healthy, responses=[{"type": "message"}]),
        "response-malformed": with_choice(healthy, token_ids=[1, True]),
        "response-too-deep": replace(healthy, responses=[json.loads("[" * 70 + "]" * 70)]),
        "no-token-ids": with_choice(healthy, token_ids=None),
        "no-prompt-token-ids": healthy.with_response(lambda response: response.pop("prompt_token_ids")),
        "no-finish-reason": with_choice(healthy, finish_reason=None),
        "usage-disagrees": healthy.with_response(lambda response: response.update(usage={"completion_tokens": 9})),
        "request-unusable": Case(healthy, requests=b"[1]\n"),
        "requests-do-not-pair-off": Case(healthy, requests=request * 2),
        "alone": Case(with_tail, with_responses=False),
        "alone-with-no-request": Case(replace(healthy, lines=healthy.lines[: 1 if anvil else 2]), with_responses=False),
    }


def native_starts():
    healthy, pair = one(), two()
    other_files = {"another.py": "1" * 64}

    def other_build(header):
        header["sources"] = other_files
        header["selftest"]["sources_sha256"] = sources_digest(other_files)

    def header(change):
        return healthy.edited(change, kind="header")

    failed = healthy.edited(lambda receipt: receipt.update(status="failed"), kind="selftest")
    second_process = [records.parse(line)._replace(process="0123abcd.0.bbbbbb").line() for line in healthy.lines[:2]]
    other_header = [line for line in header(lambda h: h.update(vllm="0.36.0")).lines if b" header " in line]
    return {
        "no-trace": replace(healthy, lines=[b"INFO The server has started.\n"]),
        "newer-format": replace(
            healthy, lines=[records.seal(b"MARKERTRACE/2" + line[13:-10]) for line in healthy.lines]
        ),
        "mixed-formats": with_lines(healthy, *one(anvil=True).lines),
        "two-processes-for-a-rank": with_lines(healthy, *second_process),
        "two-headers": with_lines(healthy, *other_header),
        "header-lost": healthy.without(kind="header"),
        "only-requests-are-left": healthy.without(request="-"),
        "header-malformed": header(lambda h: h.update(ranks="1")),
        "receipt-malformed": healthy.edited(lambda receipt: receipt.pop("status"), kind="selftest"),
        "receipt-rotated-away": healthy.without(kind="selftest"),
        "selftest-failed": failed,
        "selftest-failed-before-any-request": failed.without(request="chatcmpl-1"),
        "gate-failed-in-the-header": header(lambda h: h["selftest"]["gates"].update(sampling="failed")),
        "marker-gate-waived": header(lambda h: h["selftest"]["gates"].update(marker="waived")),
        "sampling-gate-waived": header(lambda h: h["selftest"]["gates"].update(sampling="waived")),
        "selftest-on-another-device": header(lambda h: h["selftest"].update(device="cpu")),
        "selftest-on-other-files": header(lambda h: h.update(sources=other_files)),
        "builds-differ": pair.edited(other_build, kind="header", rank=1).without(kind="selftest"),
        "servers-differ": pair.edited(lambda h: h.update(shaping=["watermark"]), kind="header", rank=1),
        "rank-lost-and-no-request": Case(pair.without(rank=1).without(request="chatcmpl-1"), with_responses=False),
        "rank-lost-and-a-record-too": pair.without(rank=1).without(kind="stores"),
        "rank-beyond-the-header": pair.edited(lambda h: h.update(ranks=1), kind="header"),
    }


def native_requests():
    healthy = one()
    unended = healthy.without(kind="end")
    sharded = mixed_ranks(two(), two(SAMPLED, quiet="N"))
    stranger = one("a X $", id="stranger", serial=2)
    twins = healthy + one(SAMPLED, id="twin", serial=2, budget=9)
    return {
        "stage-skipped": one(SAMPLED, budget=None, quiet="S"),
        "stage-bypassed": one(SAMPLED, quiet="B"),
        "forced-phrase": one("r p! X! $", forced_end="p X"),
        "close-of-two-tokens": one("x1 x2! $", forced_end="x1 x2", natural_end="x1 x2"),
        "sharded": sharded.edited(lambda header: header["topology"].update(sharded=True), kind="header"),
        "blind-rank-without-sharding": sharded,
        "request-lost-on-a-rank": two().without(rank=1, request="chatcmpl-1"),
        "replayed": healthy.edited(lambda request: request.update(shaping=["replay"]), kind="request"),
        "beam-search": answering(one(id="chatcmpl-a-0123456789abcdef-beam-0"), one(id="chatcmpl-a")),
        "record-lost": healthy.without(kind="stores"),
        "record-malformed": healthy.edited(lambda commit: commit.update(tokens=["1", 101]), piece=2),
        "record-after-the-end": with_lines(healthy, native_record("stores", 5, [])),
        "no-end": unended,
        "no-end-and-too-few-commits": unended.without(piece=3),
        "gave-up": with_lines(unended, native_record("lost", 4, {"cause": "the ring was full"})),
        "commit-out-of-step": healthy.edited(lambda commit: commit.update(at=9), piece=3),
        "end-miscounts": healthy.edited(lambda end: end.update(length=9), kind="end"),
        "store-without-its-commit": healthy.edited(lambda commit: commit.update(seen="2L"), piece=2),
        "step-disagrees": with_lines(unended, native_record("steps", 4, [[2, 2, 1, "L"]])),
        "resumed": one("r X $", budget=9, before_preemption="r r X!"),
        "resumed-past-its-commits": with_lines(unended, native_record("resume", 4, {"at": 9})),
        "id-used-twice": healthy + one(SAMPLED, serial=2, budget=9),
        "id-used-twice-and-one-damaged": (healthy + one(SAMPLED, serial=2, budget=9)).without(serial=2, piece=0),
        "id-used-twice-with-other-prompts": healthy + one(SAMPLED, serial=2, budget=9, prompt="a O"),
        "response-given-twice": replace(healthy, responses=healthy.responses * 2),
        "no-id": anonymous(healthy + stranger),
        "no-id-and-a-twin": anonymous(twins),
        "no-id-and-a-damaged-twin": anonymous(twins.without(serial=2, piece=1)),
        "no-id-and-a-damaged-stranger": anonymous((healthy + stranger).without(serial=2, piece=0)),
        "no-id-and-an-unfinished-stranger": anonymous((healthy + stranger).without(serial=2, kind="end")),
        "no-id-and-no-fit": anonymous(answering(healthy, one("a X $"))),
        "alone-and-aborted": Case(one("r X! a", max_tokens=9), with_responses=False),
        "alone-and-unfinished": Case(one("r X! a", max_tokens=9).without(kind="end"), with_responses=False),
    }


def anvil_cases():
    healthy = one(anvil=True)
    twin = one(SAMPLED, True, serial=2, budget=9)
    refused = Evidence([], [{"error": {"message": "The engine died."}}])
    second_start = one("a X $", True, budget=9)
    other_markers = [line.replace(b'"100":', b'"102":') for line in two(anvil=True).without(rank=0).lines]
    cut = ANVIL_SENTINEL + b'{"schema":"marker-trace/v1","kind":'
    return {
        "selftest-lost": healthy.without(kind="gpu_selftest"),
        "selftest-failed": healthy.edited(lambda receipt: receipt.update(passed=False), kind="gpu_selftest"),
        "only-a-selftest-beside-another-file": Case(replace(healthy, lines=healthy.lines[:1]), zipped_padding=10),
        "gave-up": with_lines(healthy, anvil_line(kind="invalid", reason="overflow")),
        "gave-up-on-one-request": with_lines(healthy + twin, anvil_line(kind="invalid", request=2)),
        "routine-line-cut": with_lines(healthy, cut + b'"step","ra\n'),
        "other-line-cut": with_lines(healthy, cut + b'"inv\n'),
        "start-lost": healthy.without(kind="request_start"),
        "step-lost": healthy.without(step=2),
        "end-lost": healthy.without(kind="request_end"),
        "step-contradicts-itself": healthy.edited(lambda step: step.update(verified_tokens=[7]), step=2),
        "start-has-another-budget": healthy.edited(lambda start: start.update(budget=5), kind="request_start"),
        "step-in-another-slot": healthy.edited(lambda step: step.update(slot=2, expanded_mapping=[2]), step=2),
        "end-miscounts": healthy.edited(lambda end: end.update(generated=9), kind="request_end"),
        "rank-too-many": two(anvil=True),
        "ranks-have-other-markers": Case(with_lines(healthy, *other_markers), ranks=2),
        "twins-in-order": healthy + twin,
        "twins-after-a-refusal": refused + healthy + twin,
        "strangers-after-a-refusal": refused + healthy + one("a X $", True, serial=2, budget=9),
        "two-starts": healthy + second_start,
        "two-starts-and-a-lost-request": healthy + second_start + replace(healthy, lines=[]),
        "unhonoured-and-a-twin-after-a-refusal": refused + unhonoured(True) + one("X O r X $", True, serial=2),
    }


def recipes():
    groups = {
        "native": in_either_format(False) | native_starts() | native_requests(),
        "anvil": in_either_format(True) | anvil_cases(),
    }
    for prefix, cases in groups.items():
        for name, case in cases.items():
            yield f"{prefix}-{name}", case if isinstance(case, Case) else Case(case)


def store(name, case):
    folder = CASES / name
    folder.mkdir(parents=True)
    (folder / "worker.log").write_bytes(case.evidence.log)
    if case.with_responses and case.evidence.responses:
        (folder / "responses.jsonl").write_bytes(case.evidence.jsonl)
    if case.requests:
        (folder / "requests.jsonl").write_bytes(case.requests)
    if case.zipped_padding:
        (folder / "worker.log.gz").write_bytes(gzip.compress(b"x" * case.zipped_padding, mtime=0))
    store_outcomes(name, ranks=list(range(case.ranks)), with_responses=case.with_responses)


def store_outcomes(name, ranks, with_responses):
    path, options = CASES / name / EXPECTED, {"with_responses": with_responses, "ranks": ranks}
    path.write_text(json.dumps(options))
    rule_sets = RULE_SETS if with_responses else RULE_SETS[1:]
    lines = ",\n".join(f"  {json.dumps(rules)}: {json.dumps(judged(name, rules))}" for rules in rule_sets)
    path.write_text(f'{json.dumps(options).removesuffix("}")}, "outcomes": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    for name, case in recipes():
        if not (CASES / name).exists():
            store(name, case)
            print(f"Stored {CASES / name}")
