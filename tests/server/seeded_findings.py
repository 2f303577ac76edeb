"""The findings that the alphabet model's replies must get, worked out from their tokens alone."""

import json
from collections import Counter

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory

OPEN, CLOSE, END = 258, 259, 257


def parts_of(tokens):
    """The reasoning, and the answer, which is None if no close came."""
    said = [token for token in tokens if token not in (OPEN, END)]
    if CLOSE not in said:
        return said, None
    return said[: said.index(CLOSE)], said[said.index(CLOSE) + 1 :]


def implied_faults(tokens, finish_reason):
    reasoning, answer = parts_of(tokens)
    if finish_reason == "length":
        if not answer:
            return ["reasoning_exhausted"]
        return ["answer_cut"] if len(reasoning) > len(answer) and END not in tokens else []
    if answer is None:
        return ["stopped_in_reasoning"]
    return [] if answer else ["empty_answer"]


def faults_of(entry):
    return [finding["code"] for finding in entry["findings"] if finding["code"] != "post_stop_tail"]


def assert_findings_are_implied(entry, reply, number):
    tokens = reply.tokens(number)
    assert faults_of(entry) == implied_faults(tokens, reply.finish_reason(number)), (reply.request, entry["findings"])
    assert entry["reasoning_tokens"] == len(parts_of(tokens)[0])
    usage = reply.bodies[-1].get("usage")
    if usage and reply.request.get("n", 1) == 1:
        assert entry["reasoning_tokens"] == usage["completion_tokens_details"]["reasoning_tokens"]


def assert_findings_need_no_log(replies, traced, model):
    """The same faults come from the responses alone, with ids and without, and no hint contradicts a verdict.

    `traced` is the receipt that was made with the log. Returns how many closes had each verdict and hint.
    """
    requests = InMemory("requests", "\n".join(json.dumps(reply.request) for reply in replies).encode())
    responses = InMemory("responses", "\n".join(reply.text for reply in replies).encode())
    with_ids = analyze(responses=responses, requests=requests, tokenizer=str(model)).document()
    text_alone = analyze(responses=responses, requests=requests).document()
    assert with_ids["summary"]["closes"] == {
        "forced": 0,
        "sampled": 0,
        "unknown": sum(traced["summary"]["closes"].values()),
    }

    choices = [(reply, number) for reply in replies for number in range(reply.request.get("n", 1))]
    receipts = (traced["requests"], with_ids["requests"], text_alone["requests"])
    hints = Counter()
    for (reply, number), proved, hinted, by_text in zip(choices, *receipts, strict=True):
        assert_findings_are_implied(hinted, reply, number)
        assert faults_of(by_text) == faults_of(hinted), (reply.request, reply.text)
        for close, hinted_close in zip(proved["closes"], hinted["closes"], strict=True):
            hints[close["verdict"], hinted_close["consistent_with"]] += 1
    assert set(hints) <= {("forced", "forced"), ("sampled", "sampled")}
    return hints
