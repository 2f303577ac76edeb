"""Requests with the same tokens can differ in verdict, so a response must never be judged by its twin's trace."""

from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from markertrace.format import records
from tests.corpus.cases import judged
from tests.traces import Evidence, compact, reasons, traced, verdicts

FORCED, SAMPLED = "r r r r X! a $", "r r r r X a $"


def without_id(response):
    return {key: value for key, value in response.items() if key != "id"}


def as_generate(response):
    """As /inference/v1/generate words it."""
    choices = [{key: value for key, value in choice.items() if key != "message"} for choice in response["choices"]]
    return {"request_id": response["id"], "prompt_token_ids": response["prompt_token_ids"], "choices": choices}


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("preempted-twin", "ambiguous_request"),
        ("generate-twin", "no_matching_trace"),
        ("unhonoured-twice", "ambiguous_request"),
    ],
)
def test_a_reported_wrong_verdict_is_unknown(case, code):
    entries = judged(f"native-reported-{case}", "stop-aware/1")["requests"]
    assert {(entry["status"], *entry["reasons"], entry["forced_indices"]) for entry in entries} == {
        ("unknown", code, None)
    }
    assert {verdict for entry in entries for _, verdict in entry["closes"]} == {"unknown"}


def test_the_reported_cut_request_says_so_and_neither_row_has_a_mask():
    cut, whole = judged("native-reported-cut-request", "stop-aware/1")["requests"]
    assert (cut["reasons"], cut["forced_indices"]) == (["incomplete_trace"], None)
    assert (whole["reasons"], whole["forced_indices"], whole["closes"]) == ([], None, [[150, "forced"]])


@pytest.mark.parametrize("lost", [["end"], ["resume"], ["resume", "end"]])
def test_tokens_that_a_resumption_may_have_voided_do_not_rule_a_twin_out(lost):
    preempted = traced(FORCED, budget=4, before_preemption="r p p p p p")
    for kind in lost:
        preempted = preempted.without(kind=kind)
    twin = traced(SAMPLED, id="twin", serial=2, budget=9)
    assert reasons(Evidence(preempted.lines + twin.lines, [without_id(preempted.responses[0])])) == [
        "ambiguous_request"
    ]


def test_tokens_after_the_last_resumption_rule_a_finished_request_out():
    opening = "r " * 40  # so that their first tokens do not tell them apart
    ours = traced(opening + "X! a $", budget=40)
    other = traced(opening + "r X a $", id="other", serial=2, budget=99, before_preemption=opening + "X")
    assert verdicts(Evidence(ours.lines + other.lines, [without_id(ours.responses[0])])) == [(40, "forced")]


def test_the_generate_route_tells_twins_apart_by_request_id():
    twins = traced(FORCED, id="generate-tokens-a", budget=4) + traced(SAMPLED, id="generate-tokens-b", serial=2)
    entries = replace(twins, responses=list(map(as_generate, twins.responses))).receipt()["requests"]
    assert [(entry["id"], entry["forced_indices"]) for entry in entries] == [
        ("generate-tokens-a", [4]),
        ("generate-tokens-b", []),
    ]


def test_mixed_streams_of_the_generate_route_are_told_apart_too():
    twins = traced(FORCED, id="generate-tokens-a", budget=4) + traced(SAMPLED, id="generate-tokens-b", serial=2)
    chunks = []
    for first, last, finish_reason in ((0, 3, None), (3, 7, "stop")):
        for response in map(as_generate, twins.responses):
            tokens = response["choices"][0]["token_ids"][first:last]
            chunks.append(response | {"choices": [{"index": 0, "token_ids": tokens, "finish_reason": finish_reason}]})
    stream = b"".join(b"data: " + compact(chunk) + b"\n\n" for chunk in chunks)
    receipt = analyze(logs=InMemory("log", twins.log), responses=InMemory("stream", stream))
    assert [entry["forced_indices"] for entry in receipt.entries()] == [[4], []]


def test_a_response_that_cannot_be_judged_keeps_its_id():
    evidence = replace(traced(FORCED), responses=[{"id": "msg_1", "type": "message"}])
    assert (evidence.entry()["id"], reasons(evidence)) == ("msg_1", ["incomplete_response"])


def test_a_request_that_cannot_be_ruled_out_is_named():
    running = traced("r p p p p", id="running", serial=2).without(kind="end")
    ours = traced(FORCED, budget=4)
    (reason,) = Evidence(ours.lines + running.lines, [without_id(ours.responses[0])]).entry()["reasons"]
    assert reason["code"] == "ambiguous_request"
    assert "chatcmpl-1 fits it. The records of running have a gap or no end" in reason["message"]


@st.composite
def a_request(draw, serial):
    """Its evidence and its true mask. Few ids and few outputs, so that twins are common."""
    thoughts, is_forced = draw(st.sampled_from([3, 4])), draw(st.booleans())
    words = ["r"] * thoughts + ["X!" if is_forced else "X", "a", "$"]
    before_preemption = None
    if draw(st.booleans()):
        kept = draw(st.integers(0, len(words) - 1))
        before_preemption = " ".join(words[:kept] + ["p"] * draw(st.integers(0, 5)))
    evidence = traced(
        " ".join(words),
        id=draw(st.sampled_from("abc")),
        serial=serial,
        ranks=draw(st.shared(st.integers(1, 2), key="ranks")),
        budget=thoughts if is_forced else 99,
        before_preemption=before_preemption,
    )
    return evidence, [thoughts] if is_forced else []


@st.composite
def some_lines_lost(draw, lines):
    """On every rank alike: the last ones, as when a log is saved early, and any others. One always stays."""
    pieces = sorted({record.piece for record in map(records.parse, lines) if record.request != "-"})
    if draw(st.booleans()):
        pieces = pieces[: draw(st.integers(1, len(pieces)))]
    kept = set(pieces) - draw(st.sets(st.sampled_from(pieces), max_size=min(2, len(pieces) - 1)))
    return [line for line in lines if (record := records.parse(line)).request == "-" or record.piece in kept]


def test_no_mix_of_twins_resumptions_lost_records_and_missing_ids_gives_a_wrong_verdict():
    outcomes = set()

    @given(st.data())
    def never_wrong(data):
        lines, responses, masks = [], [], []
        for serial in range(data.draw(st.integers(1, 3))):
            evidence, mask = data.draw(a_request(serial))
            lines += data.draw(some_lines_lost(evidence.lines)) if data.draw(st.booleans()) else evidence.lines
            if serial == 0 or data.draw(st.booleans()):  # not every client keeps its response
                form = data.draw(st.sampled_from([without_id, as_generate, dict]))
                responses.append(form(evidence.responses[0]))
                masks.append(mask)
        for entry, mask in zip(Evidence(lines, responses).receipt()["requests"], masks, strict=True):
            (close,) = entry["closes"]
            outcomes.update([close["verdict"], *(reason["code"] for reason in entry["reasons"])])
            if entry["status"] == "reconciled":
                assert (close["verdict"], entry["forced_indices"]) == ("forced" if mask else "sampled", mask)
            else:
                assert (close["verdict"], entry["forced_indices"], bool(entry["reasons"])) == ("unknown", None, True)

    never_wrong()
    assert outcomes >= {"forced", "sampled", "ambiguous_request", "missing_record", "incomplete_trace"}


def test_in_the_older_format_no_mix_of_twins_lost_records_and_lost_responses_gives_a_wrong_verdict():
    outcomes = set()

    @given(st.data())
    def never_wrong(data):
        lines, responses, truths = [], [], []
        for serial in range(1, data.draw(st.integers(1, 3)) + 1):
            truth = data.draw(st.sampled_from(["forced", "sampled"]))
            output = data.draw(st.sampled_from(["r", "a"])) + (" X! $" if truth == "forced" else " X $")
            evidence = traced(output, anvil=True, ranks=1, serial=serial, budget=1)
            lost = data.draw(st.sampled_from([{}, {"kind": "request_start"}, {"step": 2}, {"kind": "request_end"}]))
            lines += evidence.without(**lost).lines if lost else evidence.lines
            if data.draw(st.booleans()):
                responses += evidence.responses
                truths.append(truth)
        assume(responses)
        for entry, truth in zip(Evidence(lines, responses).receipt(ranks=[0])["requests"], truths, strict=True):
            (close,) = entry["closes"]
            outcomes.add(close["verdict"])
            assert close["verdict"] in (truth, "unknown")

    never_wrong()
    assert outcomes == {"forced", "sampled", "unknown"}
