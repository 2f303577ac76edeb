"""The findings that the alphabet model's replies must get, worked out from their tokens alone."""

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
