"""Cases in the older format."""

from dataclasses import replace

from markertrace.format.anvil import ANVIL_SENTINEL
from tests.corpus.recipes.parts import (
    FORCED,
    SAMPLED,
    Case,
    answering,
    anvil_line,
    one,
    two,
    unhonoured,
    with_choice,
    with_lines,
)
from tests.traces import Evidence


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


def anvil_details():
    """Each of these turns on one condition inside a rule."""
    healthy = one(anvil=True)
    sampled, forced = one(SAMPLED, True, budget=9), one(FORCED, True, serial=2)
    stranger = one("a X $", True, serial=2, budget=9)
    refused = Evidence([], [{"error": {"message": "The prompt is too long."}}])
    all_stages = ("before_budget", "after_budget", "before_commit", "after_commit")

    def only_the_second_response(second):
        return Evidence(sampled.lines + second.lines, forced.responses)

    def without_boundary(step):
        step["boundary_enabled"] = False

    def set_markers(*stages):
        def change(step):
            for stage in stages:
                step[stage]["markers"]["100"] = []

        return change

    def one_further(step):
        for stage in all_stages:
            step[stage]["total_len"] += 1
        step["effective_positions"][0] += 1
        step["force_rows"][0][5] += 1
        step["committed"][0]["position"] += 1

    return {
        "refusal-takes-no-place": refused + healthy + stranger,
        "cut-response-takes-its-place": with_choice(healthy, finish_reason=None) + stranger,
        "damaged-stranger-with-a-store": answering(sampled + one("a X! $", True, serial=2).without(step=3), sampled),
        "twin-without-its-end": only_the_second_response(forced.without(kind="request_end")),
        "twin-without-a-step": only_the_second_response(forced.without(step=2)),
        "twin-without-its-start": only_the_second_response(forced.without(kind="request_start")),
        "damaged-stranger": answering(sampled + stranger.without(kind="request_end"), sampled),
        "damaged-request-with-another-prompt": answering(
            sampled + one(FORCED, True, serial=2, prompt="a O").without(kind="step"), sampled
        ),
        "damaged-twin-with-the-same-stores": answering(healthy + forced.without(kind="request_end"), healthy),
        "stranger-with-other-stores": answering(sampled + one("r a! $", True, serial=2), sampled),
        "two-starts-and-a-response-too-few": healthy + one("a X $", True, budget=9) + replace(forced, responses=[]),
        "no-boundary": with_choice(healthy.edited(without_boundary, kind="step"), finish_reason="abort"),
        "boundary-has-another-prompt": healthy.edited(
            lambda step: step["boundary_metadata"].__setitem__(1, 5), kind="step"
        ),
        "steps-in-another-slot": healthy.edited(lambda step: step.update(slot=2, expanded_mapping=[2]), kind="step"),
        "step-skips-a-position": healthy.edited(one_further, step=3),
        "step-forgets-a-marker": healthy.edited(set_markers(*all_stages), step=3),
        "commit-forgets-a-marker": healthy.edited(set_markers("after_commit"), step=3),
        "gave-up-on-a-request-with-no-records": with_lines(
            healthy + replace(forced, lines=[]), anvil_line(kind="invalid", request=2)
        ),
        "beside-another-file": Case(healthy, zipped_padding=10),
    }
