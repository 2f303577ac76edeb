"""Cases with the server's records, with responses that have no token ids, and with logs of markers only."""

from dataclasses import replace

from tests.corpus.recipes.parts import FORCED, SAMPLED, Case, anonymous, answering, one, two, with_choice, with_lines
from tests.traces import Evidence, plain

LONG = "r X! a a a $"
FAILURE = {"error": {"message": "Internal server error", "type": "InternalServerError", "code": 500}}


def served(output=FORCED, **details):
    return one(output, **{"suffix": "0000000a"} | details)


def twin(output=SAMPLED, **details):
    """Another request with the same id."""
    return one(output, **{"suffix": "0000000b", "serial": 2, "budget": 9} | details)


def alone(evidence, ranks=1):
    return Case(evidence, ranks, with_responses=False)


def recorded(evidence, **fields):
    return evidence.edited(lambda record: record.update(fields), kind="output")


def only_recorded(evidence):
    return replace(evidence, lines=[line for line in evidence.lines if b" output " in line])


def first_response(evidence):
    return replace(evidence, responses=evidence.responses[:1])


def unrandomised(evidence):
    for kind in ("request", "output"):
        evidence = evidence.edited(lambda record: record.pop("suffix"), kind=kind)
    return evidence


def with_usage(evidence, **counts):
    return evidence.with_response(lambda response: response["usage"].update(counts))


def by_the_servers_record():
    healthy, running = served(), served(LONG).without(kind="end")
    other_suffix = two(suffix="0000000a").edited(lambda r: r.update(suffix="0000000b"), kind="request", rank=1)
    other_time = two(suffix="0000000a", time=5).edited(lambda r: r.update(time=6), kind="request", rank=1)
    return {
        "served": healthy,
        "served-alone": alone(healthy),
        "served-alone-with-a-tail": alone(served("X $ O r X!")),
        "served-alone-to-a-stop-string": alone(served("r r X! a $", budget=2, stop_string_after=2)),
        "served-alone-aborted": alone(recorded(served(LONG, stop_string_after=3), finish_reason="abort")),
        "served-alone-with-an-error": alone(recorded(served(LONG, stop_string_after=3), finish_reason="error")),
        "served-alone-twins": alone(healthy + twin()),
        "served-alone-ranks-have-other-times": alone(other_time, ranks=2),
        "served-alone-ranks-have-other-suffixes": alone(other_suffix, ranks=2),
        "served-alone-not-randomised": alone(unrandomised(healthy)),
        "served-alone-not-randomised-twins": alone(unrandomised(healthy + twin())),
        "served-alone-other-digest": alone(recorded(healthy, digest="0" * 32)),
        "served-alone-longer-than-the-commits": alone(recorded(healthy, length=4)),
        "served-alone-ahead-of-the-trace": alone(running.without(piece=4)),
        "served-alone-unexplained-ending": alone(recorded(healthy, finish_reason="length")),
        "served-alone-record-malformed": alone(recorded(healthy, length="3")),
        "served-alone-record-of-a-twin-only": alone(
            with_lines(healthy.without(kind="output"), *only_recorded(twin()).lines)
        ),
        "served-alone-start-rotated-away": alone(healthy.without(kind="request")),
        "served-alone-no-worker-log": alone(only_recorded(healthy)),
        "served-other-length": answering(
            served(LONG, masked=True, stop_string_after=4), one(LONG, stop_string_after=3)
        ),
        "served-twins-with-other-tokens": healthy + twin("a X $"),
        "served-twins-with-the-same-tokens": healthy + twin(),
        "served-twin-untraced": first_response(healthy + only_recorded(twin())),
        "served-own-trace-lost": answering(healthy + only_recorded(twin("r r X $")), twin("r r X $")),
    }


def by_id_alone():
    healthy, older = plain(served()), plain(one())
    prefill = one("r", engine="feedbeef", max_tokens=1)
    flagged_prefill = prefill.edited(lambda request: request.update(prefill_only=True), kind="request")
    cut = plain(one("r r X! a $", budget=2, stop_string_after=2))

    def completion(response):
        response["id"] = "cmpl-1"
        response["choices"][0] |= {"message": None, "text": ""}

    return {
        "by-id": healthy,
        "by-id-without-usage": plain(served(), usage=False),
        "by-id-other-usage": with_usage(healthy, completion_tokens=4),
        "by-id-other-prompt-length": with_usage(healthy, prompt_tokens=4),
        "by-id-other-ending": with_choice(healthy, finish_reason="length"),
        "by-id-twins-with-other-lengths": plain(served() + twin("r r X $")),
        "by-id-twins-with-one-length": plain(served() + twin("a X $")),
        "by-id-given-twice": replace(healthy, responses=healthy.responses * 2),
        "by-id-without-an-id": anonymous(healthy),
        "by-id-older-log": older,
        "by-id-older-log-to-a-stop-string": cut,
        "by-id-older-log-other-usage": with_usage(older, completion_tokens=4),
        "by-id-older-log-unfinished": plain(one(LONG).without(kind="end").without(piece=4)),
        "by-id-older-log-twins": plain(one() + one("r r X $", serial=2, budget=9)),
        "rust-completion": one(id="cmpl-1").with_response(completion),
        "prefill-and-decode": first_response(one() + prefill),
        "prefill-and-decode-of-one-token": first_response(one("r", max_tokens=1) + prefill),
        "prefill-and-decode-without-usage": plain(first_response(served() + flagged_prefill), usage=False),
        "prefill-without-its-decode": plain(answering(flagged_prefill, one()), usage=False),
    }


def completions(prompts, n, lacking=()):
    """A plain completion whose every choice closes at an index of its own, which is its number."""
    evidence, choices = Evidence([], []), []
    for number in range(prompts * n):
        prompt, sample = divmod(number, n)
        choices.append({"index": number, "text": "", "finish_reason": "stop"})
        if number not in lacking:
            details = {"id": f"{sample}_cmpl-1-{prompt}", "serial": number + 1, "budget": number}
            evidence += served("r " * number + "X! $", **details)
    return replace(evidence, responses=[{"id": "cmpl-1", "object": "text_completion", "choices": choices}])


def turns(logged, **usage):
    """A reply of /v1/responses, of whose turns the log has only some. Each had three tokens."""
    evidence = Evidence([], [])
    for turn in logged:
        evidence += served(id=f"resp_1_{turn}", serial=turn + 1)
    reply = {"id": "resp_1", "object": "response", "status": "completed", "output": [], "usage": usage}
    return replace(evidence, responses=[reply])


def with_anothers_trace():
    """A plain response's own trace is not in the logs, and another could be taken for it. Some are controls."""
    aborted = recorded(served("r r", max_tokens=9), finish_reason="abort")
    failed = recorded(served("r r", max_tokens=9), finish_reason="error")
    retry = plain(served(), usage=False)
    at_a_stop_string = plain(served(stop_string_after=2), usage=False)
    repetition = recorded(plain(served("r r", max_tokens=9, masked=True)), finish_reason="repetition")
    repetition = with_choice(repetition, finish_reason="repetition", stop_reason="repetition_detected")
    broken = completions(3, 3).with_response(lambda response: response["choices"].pop())
    as_rust_names_it = {"id": "cmpl-1-0", "choices": [{"index": 0, "text": "", "finish_reason": "stop"}]}
    return {
        "retry-of-an-aborted-attempt": answering(aborted, retry),
        "retry-of-a-failed-attempt": answering(failed, retry),
        "retry-that-called-a-tool": with_choice(answering(aborted, retry), finish_reason="tool_calls"),
        "retry-at-its-cap-older-log": with_choice(answering(one("r r", max_tokens=9), retry), finish_reason="length"),
        "retry-at-a-stop-string": answering(served(), at_a_stop_string),
        "retry-at-another-stop-string": with_choice(at_a_stop_string, stop_reason="FIN"),
        "masked-by-id-to-a-stop-string": plain(served(stop_string_after=2, masked=True), usage=False),
        "masked-by-id-to-a-repetition": repetition,
        "retry-not-randomised": first_response(unrandomised(served() + only_recorded(twin()))),
        "completions-whole": completions(2, 3),
        "completions-first-prompt-rotated-away": completions(2, 3, lacking=range(3)),
        "completions-last-choice-never-came": broken,
        "completions-id-like-a-prompts-name": Evidence(served(id="cmpl-1-0").lines, [as_rust_names_it]),
        "turns-whole": turns([0, 1], output_tokens=6),
        "turns-fewer-than-listed": turns([0], output_tokens_details={"output_tokens_per_turn": [3, 3]}),
        "turns-shorter-than-usage": turns([0, 1], output_tokens=9),
    }


def with_markers_only():
    healthy = served(masked=True)
    split_close = served("r x1 x2 x1 a $", masked=True, budget=9, natural_end="x1 x2", forced_end="x1 x2")
    with_a_digest = with_lines(healthy.without(kind="output"), *only_recorded(served()).lines)
    return {
        "masked": healthy,
        "masked-alone": alone(healthy),
        "masked-by-id": plain(healthy),
        "masked-alone-without-a-record": alone(one(masked=True)),
        "masked-alone-close-in-two-commits": alone(split_close),
        "masked-alone-force-lost": alone(served("r 0! X! $", masked=True)),
        "masked-alone-token-dropped": alone(recorded(served("r r X a $", masked=True), marks=[[1, 101], [4, 9]])),
        "masked-alone-record-has-a-digest": alone(with_a_digest),
        "masked-response-has-another-close": answering(one(masked=True), one("X X $")),
        "masked-response-has-the-lost-token": answering(one("r 0! $", masked=True), one("r X $")),
        "masked-response-without-an-id": anonymous(healthy),
        "masked-twin-of-a-response-without-an-id": anonymous(one() + twin(masked=True, id="b", engine="feedbeef")),
    }


def failed_requests():
    return {
        "failed-without-an-id": Evidence(served().lines, [FAILURE]),
        "failed-with-an-id": Evidence(served().lines, [FAILURE | {"id": "chatcmpl-1"}]),
        "failed-with-an-id-and-no-trace": Evidence(served().lines, [FAILURE | {"id": "chatcmpl-2"}]),
        "failed-and-sent-again": Evidence((served() + twin()).lines, [FAILURE | {"id": "chatcmpl-1"}]),
        "failed-with-other-tokens": with_choice(served(), token_ids=[2], finish_reason="error"),
    }
