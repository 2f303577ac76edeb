"""Cases in our own format."""

from dataclasses import replace

from markertrace.format import records
from markertrace.format.header import sources_digest
from tests.corpus.recipes.parts import (
    SAMPLED,
    Case,
    anonymous,
    answering,
    anvil_line,
    mixed_ranks,
    native_record,
    one,
    two,
    with_choice,
    with_lines,
)
from tests.traces import Evidence, compact, ids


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


def completion(prompts, n):
    """Each choice closes at another index, so a wrong match shows."""
    names = [f"cmpl-1-{i // n}" if n == 1 else f"{i % n}_cmpl-1-{i // n}" for i in range(prompts * n)]
    each = [one("r " * i + "X $", id=name, serial=i + 1, budget=9) for i, name in enumerate(names)]
    choices = [
        {"index": i, "text": "", "token_ids": evidence.responses[0]["choices"][0]["token_ids"], "finish_reason": "stop"}
        for i, evidence in enumerate(each)
    ]
    lines = [line for evidence in each for line in evidence.lines]
    return Evidence(lines, [{"id": "cmpl-1", "prompt_token_ids": ids("O"), "choices": choices}])


def native_matches():
    healthy = one()
    first, second = one(id="0_chatcmpl-1"), one(SAMPLED, id="1_chatcmpl-1", serial=2, budget=9)
    samples = [first.responses[0]["choices"][0], second.responses[0]["choices"][0] | {"index": 1}]
    unnumbered = one("a X $", serial=3)  # the same id, used again with n = 1

    def of_two_samples(choices):
        return Evidence((first + second + unnumbered).lines, [healthy.responses[0] | {"choices": choices}])

    # These begin alike for longer than a quick comparison looks.
    opening = "r " * 34
    ours = one(opening + "X! a a a $", budget=34)
    stranger = one(opening + "a X a a $", id="stranger", serial=2, budget=99)
    preempted = one(opening + "X! a a a $", budget=34, before_preemption="r r p p p p")
    twin = one(opening + "X a a a $", id="twin", serial=2, budget=99)
    inside_the_prompt = twin.edited(lambda commit: commit.update(at=0), piece=1)
    dropped = records.Record("0123abcd.0.aaaaaa", 0, "dropped", "-", 2, 0, b'{"requests":1,"lines":0}').line()
    unended = one("r X!", max_tokens=2).without(kind="end")
    cut = with_choice(healthy, token_ids=[1], finish_reason=None)
    return {
        "chat-with-two-samples": of_two_samples(samples),
        "chat-with-only-its-second-sample": of_two_samples(samples[1:]),
        **{
            f"completion-{prompts}-by-{n}": completion(prompts, n)
            for prompts, n in ((1, 1), (2, 1), (2, 2), (1, 4), (2, 3))
        },
        "generate-route": anonymous(healthy).with_response(lambda response: response.update(request_id="chatcmpl-1")),
        "cut-response-with-the-same-id": healthy + replace(cut, lines=[]),
        "cut-response-with-no-id": healthy + replace(anonymous(cut), lines=[]),
        "cut-response-with-other-tokens": healthy + replace(with_choice(cut, token_ids=[2]), lines=[]),
        "bare-response-with-the-same-id": healthy + Evidence([], [{"id": "chatcmpl-1", "choices": [{"index": 0}]}]),
        "response-beyond-an-unfinished-trace": answering(unended, one("r X!", max_tokens=2) + healthy),
        "no-id-and-dropped-requests-and-a-gap": anonymous(with_lines(healthy.without(kind="stores"), dropped)),
        "other-response-with-the-same-id": healthy + replace(one("a X $"), lines=[]),
        "longer-response-with-the-same-id": answering(one("r X!", max_tokens=2), one("r X!", max_tokens=2) + healthy),
        "no-id-and-dropped-requests": anonymous(with_lines(healthy, dropped)),
        "id-and-dropped-requests": with_lines(healthy, dropped),
        "no-id-and-a-late-stranger": anonymous(ours + stranger),
        "no-id-and-a-shorter-stranger": anonymous(ours + one(opening + "X", id="stranger", serial=2, budget=99)),
        "no-id-and-a-stranger-with-an-early-gap": anonymous(ours + stranger.without(piece=3)),
        "no-id-and-a-stranger-with-a-late-gap": anonymous(ours + stranger.without(piece=20)),
        "no-id-and-a-stranger-inside-the-prompt": anonymous(ours + inside_the_prompt),
        "no-id-and-only-an-unfinished-stranger": anonymous(answering(stranger.without(kind="end"), ours)),
        "no-id-and-preempted": anonymous(preempted),
        "no-id-preempted-and-unfinished": anonymous(preempted.without(kind="end")),
        "no-id-preempted-and-a-twin": anonymous(preempted + twin),
        "no-id-resumption-lost-and-a-twin": anonymous(preempted.without(kind="resume") + twin),
        "no-id-all-lost-from-the-resumption-and-a-twin": anonymous(
            replace(preempted, lines=preempted.lines[:6]) + twin
        ),
    }


def native_details():
    """Each of these turns on one condition inside a rule."""
    healthy, pair = one(), two()
    unended = healthy.without(kind="end")
    running = two("r X! a a a", max_tokens=9)

    def selftest(change):
        return healthy.edited(lambda header: change(header["selftest"]), kind="header")

    def sharded(evidence):
        return evidence.edited(lambda header: header["topology"].update(sharded=True), kind="header")

    def capped_by_context(request):
        request.update(max_tokens=None, max_length=4)

    def alone(evidence):
        return Case(evidence, with_responses=False)

    failed_on_one = pair.edited(lambda receipt: receipt.update(status="failed"), kind="selftest", rank=1)
    return {
        "ranks-commit-other-tokens": mixed_ranks(pair, two("a X! $")),
        "ranks-store-other-tokens": pair.edited(lambda stores: stores[0].__setitem__(4, 3), kind="stores", rank=1),
        "ranks-see-other-stages": mixed_ranks(two(SAMPLED), two(SAMPLED, quiet="S")),
        "ranks-end-apart": mixed_ranks(pair, two("r X! $ a")),
        "rank-behind-in-the-tail": mixed_ranks(pair.without(kind="end"), two("r X! $ a")),
        "sharded-ranks-disagree": sharded(mixed_ranks(pair, two(SAMPLED))),
        "no-max-tokens": healthy.edited(lambda request: request.update(max_tokens=None), kind="request"),
        "capped-by-the-context": one("r X! a a", max_tokens=3).edited(capped_by_context, kind="request"),
        "stop-without-a-stop-token": with_choice(one("r X! a $"), token_ids=[1, 101, 2]),
        "stop-on-another-token": with_choice(healthy, stop_reason=2),
        "tool-call-at-a-stop-token": with_choice(healthy, finish_reason="tool_calls"),
        "tool-call-at-the-cap": with_choice(one("r X! a", max_tokens=3), finish_reason="tool_calls"),
        "usage-agrees": healthy.with_response(lambda response: response.update(usage={"completion_tokens": 3})),
        "requests-pair-off": Case(healthy, requests=compact({"messages": []})),
        "resumed-inside-the-prompt": with_lines(unended, native_record("resume", 4, {"at": 0})),
        "only-part-of-the-first-record": with_lines(
            healthy.without(request="chatcmpl-1"), native_record("request+", 0, {})
        ),
        "store-ahead-of-its-commit": with_lines(
            unended, native_record("stores", 4, [[4, 4, 0, 1, 101, 0, 0, 1, 1, 0, 2]])
        ),
        "store-on-another-row": healthy.edited(lambda commit: commit.update(seen="FL"), piece=2),
        "store-past-the-commits": healthy.edited(lambda stores: stores[0].__setitem__(1, 9), kind="stores"),
        "status-failed-in-the-header": selftest(lambda summary: summary.update(status="failed")),
        "status-missing-in-the-header": selftest(lambda summary: summary.pop("status")),
        "sampling-gate-not-run": selftest(lambda summary: summary["gates"].update(sampling="not_run")),
        "one-rank-failed-and-stopped-the-other": failed_on_one.without(kind="header"),
        "header-lost-on-one-rank": pair.without(kind="header", rank=1),
        "beside-a-newer-line": with_lines(healthy, records.seal(b"MARKERTRACE/2" + healthy.lines[0][13:-10])),
        "beside-an-older-selftest": with_lines(healthy, anvil_line(kind="gpu_selftest", passed=True)),
        "alone-at-a-stop-with-no-end": alone(unended),
        "alone-with-a-rank-behind": alone(running.without(rank=0, kind="end").without(rank=0, piece=4)),
        "alone-and-cut-by-rotation": alone(healthy.without(kind="request")),
    }
