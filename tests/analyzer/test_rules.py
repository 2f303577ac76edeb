"""One test for each way in which evidence can fall short."""

import pytest

from markertrace.format import records
from markertrace.format.header import sources_digest
from tests.traces import Evidence, ids, reasons, traced, verdicts

HEALTHY = "r r X! a $"
both_formats = pytest.mark.parametrize("anvil", [False, True], ids=["ours", "anvil"])


def choice(**fields):
    return lambda response: response["choices"][0].update(fields)


def message(evidence, **options):
    return evidence.entry(**options)["reasons"][0]["message"]


@both_formats
@pytest.mark.parametrize("rules", ["exact", "stop-aware"])
def test_each_close_has_its_own_verdict(anvil, rules):
    assert verdicts(traced("r r X! r X a $", anvil), rules=rules) == [(2, "forced"), (4, "sampled")]


def test_the_default_rules_follow_the_format():
    assert traced(HEALTHY).receipt(rules=None)["rules"] == "stop-aware/2"
    assert traced(HEALTHY, anvil=True).receipt(rules=None)["rules"] == "exact/1"


def test_other_rules_than_the_default_or_the_plans_are_a_reanalysis():
    assert traced(HEALTHY).receipt(rules="exact")["reanalysis"]
    assert not traced(HEALTHY).receipt(rules="exact", planned_rules="exact/1")["reanalysis"]
    assert not traced(HEALTHY).receipt()["reanalysis"]


@both_formats
def test_a_tail_is_reported_and_never_counted(anvil):
    evidence = traced("r X a $ O r r X! a", anvil)
    assert verdicts(evidence) == [(1, "sampled")]
    assert (evidence.entry()["tail"], evidence.entry()["forced_indices"]) == (5, [])
    assert reasons(evidence, rules="exact") == ["sequence_mismatch"]


def test_a_close_with_any_forced_token_is_forced():
    close = traced("r x1 x2! a $", forced_end="x1 x2", natural_end="x1 x2").entry()["closes"][0]
    assert (close["index"], close["verdict"], close["origins"]) == (1, "forced", ["sampled", "forced"])


def test_the_model_is_judged_by_the_first_forced_token():
    close = traced("r r p! X! a $", forced_end="p X").entry()["closes"][0]
    assert (close["index"], close["first_forced_index"]) == (3, 2)


def test_a_close_from_a_row_that_stored_another_token_is_unknown():
    evidence = traced("r r X! a $", forced_end="p X").edited(lambda stores: stores[0].__setitem__(4, 3), kind="stores")
    assert (verdicts(evidence), reasons(evidence)) == ([(2, "unknown")], ["store_not_honoured"])


def test_a_skipped_stage_is_an_observation():
    assert verdicts(traced("r X a $", budget=None, quiet="S")) == [(1, "sampled")]


@pytest.mark.parametrize(("anvil", "quiet"), [(False, "N"), (False, "B"), (True, "N")])
def test_a_row_that_nobody_observed_is_not_sampled(anvil, quiet):
    evidence = traced("r X a $", anvil, quiet=quiet)
    assert (verdicts(evidence), reasons(evidence)) == ([(1, "unknown")], ["unobserved_row"])


@both_formats
def test_a_lost_rank_is_unknown(anvil):
    assert reasons(traced(HEALTHY, anvil).without(rank=1)) == ["missing_rank"]


def test_a_rank_that_lost_only_this_request_is_unknown():
    assert reasons(traced(HEALTHY).without(rank=1, request="chatcmpl-1")) == ["missing_rank"]


def test_anvil_ranks_are_0_and_1_unless_told():
    assert reasons(traced(HEALTHY, True, ranks=4)) == ["unexpected_rank"]
    assert reasons(traced(HEALTHY, True, ranks=4), ranks=range(4)) == []


@both_formats
def test_ranks_that_disagree_give_the_step_the_index_and_each_view(anvil):
    evidence = traced(HEALTHY, anvil).without(rank=1)
    evidence = Evidence(evidence.lines + traced("r r X a $", anvil).without(rank=0).lines, evidence.responses)
    assert reasons(evidence) == ["ranks_disagree"]
    assert (
        "step 3, index 2, rank 0 committed token 101 and saw a store; rank 1 committed token 101 and saw no store"
        in message(evidence)
    )


def test_only_sharded_sampling_lets_a_rank_see_nothing():
    evidence = traced(HEALTHY).without(rank=1)
    evidence = Evidence(evidence.lines + traced("r r X a $", quiet="N").without(rank=0).lines, evidence.responses)
    assert reasons(evidence) == ["ranks_disagree"]
    assert verdicts(evidence.edited(lambda h: h["topology"].update(sharded=True), kind="header")) == [(2, "forced")]


def test_ranks_that_ran_different_files_are_unknown():
    sources = {"vllm/v1/worker/gpu/sample/thinking_budget.py": "1" * 64}
    digest = {"sources_sha256": sources_digest(sources)}
    evidence = traced(HEALTHY).edited(
        lambda h: (h.update(sources=sources), h["selftest"].update(digest)), kind="header", rank=1
    )
    evidence = evidence.without(kind="selftest")
    assert reasons(evidence) == ["builds_differ"]
    assert "thinking_budget.py" in message(evidence)


def test_a_lost_record_touches_only_its_own_request():
    evidence = (traced(HEALTHY) + traced(HEALTHY, id="other", serial=2)).without(serial=1, rank=1, kind="stores")
    first, second = evidence.receipt()["requests"]
    assert first["reasons"][0]["code"] == "missing_record"
    assert "rank 1 has no record 2" in first["reasons"][0]["message"]
    assert second["status"] == "reconciled"


def test_commits_that_cover_the_response_need_no_end_record():
    evidence = traced(HEALTHY).without(kind="end")
    assert verdicts(evidence) == [(2, "forced")]
    assert reasons(evidence, rules="exact") == ["missing_end"]
    assert reasons(evidence.without(piece=4)) == ["incomplete_trace"]


@pytest.mark.parametrize(
    ("lost", "code"),
    [
        ({"kind": "request_start"}, "missing_start"),
        ({"step": 2}, "missing_step"),
        ({"kind": "request_end"}, "missing_end"),
    ],
)
def test_anvil_needs_every_record_on_every_rank(lost, code):
    assert reasons(traced(HEALTHY, anvil=True).without(rank=1, **lost)) == [code]


@pytest.mark.parametrize(
    "change",
    [
        lambda step: step["committed"][0].update(budget_store=0),
        lambda step: step["force_rows"][0].__setitem__(1, 0),
        lambda step: step.update(verified_tokens=[7]),
        lambda step: step.update(counts_after_commit=[2, 0]),
        lambda step: step.update(marker_logits_after=[["-inf", 1.5]]),
        lambda step: step["after_commit"].update(markers={"100": [0], "101": []}),
        lambda step: step.update(slot=2, expanded_mapping=[2]),
    ],
)
def test_anvil_facts_that_are_stated_twice_must_agree(change):
    assert "contradictory_records" in reasons(traced(HEALTHY, anvil=True).edited(change, step=3))


def test_a_store_and_its_commit_must_agree():
    assert set(reasons(traced(HEALTHY).edited(lambda c: c.update(seen="2L"), kind="commit", piece=3))) == {
        "contradictory_records"
    }


@both_formats
def test_a_duplicate_key_is_malformed(anvil):
    evidence = traced(HEALTHY, anvil)
    lines = [line.replace(b'"budget":2', b'"budget":3,"budget":2', 1) for line in evidence.lines]
    lines = lines if anvil else [records.seal(line[:-10]) for line in lines]
    assert reasons(Evidence(lines, evidence.responses))[0] == "malformed_record"


@both_formats
def test_exact_repeats_are_one_record_and_conflicts_are_unknown(anvil):
    evidence, other = traced(HEALTHY, anvil), traced("r r X a $", anvil)
    assert verdicts(Evidence(evidence.lines * 2, evidence.responses)) == [(2, "forced")]
    assert "conflicting_records" in reasons(Evidence(evidence.lines + other.lines[1:], evidence.responses))


def test_a_resumption_voids_the_commits_from_its_point_on():
    evidence = traced("r r X! a", ranks=1).without(kind="end")
    again = [("resume", b'{"at":2}'), ("commit", b'{"at":2,"seen":"3L","tokens":[101,2,9]}')]
    lines = [
        records.Record("0123abcd.0.aaaaaa", 0, kind, "chatcmpl-1", 1, 4 + i, body).line()
        for i, (kind, body) in enumerate(again)
    ]
    evidence = Evidence(evidence.lines + lines, traced("r X a $").responses)
    assert verdicts(evidence) == [(1, "sampled")]
    assert evidence.entry()["forced_indices"] == []


def test_the_header_carries_the_receipt_through_log_rotation():
    assert reasons(traced(HEALTHY).without(kind="selftest")) == []
    assert reasons(traced(HEALTHY).without(kind="header")) == ["missing_header"]


@pytest.mark.parametrize(
    ("kind", "change", "code"),
    [
        ("header", lambda header: header.pop("selftest"), "missing_selftest"),
        ("header", lambda header: header["selftest"]["gates"].update(marker="waived"), "missing_selftest"),
        ("header", lambda header: header["selftest"].update(device="cpu"), "selftest_mismatch"),
        ("header", lambda header: header.update(sources={}), "selftest_mismatch"),
        ("selftest", lambda receipt: receipt["device"].update(name="another GPU"), "selftest_mismatch"),
        ("selftest", lambda receipt: receipt.update(status="failed"), "selftest_failed"),
    ],
)
def test_a_passed_receipt_for_this_device_and_these_files_is_required(kind, change, code):
    assert reasons(traced(HEALTHY).edited(change, kind=kind, rank=1)) == [code]


def test_anvil_requires_a_passed_receipt():
    evidence = traced(HEALTHY, anvil=True)
    failed = evidence.edited(lambda receipt: receipt.update(passed=False), kind="gpu_selftest").lines[0]
    assert reasons(evidence.without(kind="gpu_selftest")) == ["missing_selftest"]
    assert reasons(Evidence([*evidence.lines, failed], evidence.responses)) == ["selftest_failed"]


def test_a_failed_start_does_not_touch_the_next_one():
    failed = traced(HEALTHY, engine="ffffffff").edited(lambda r: r.update(status="failed"), kind="selftest")
    evidence = traced(HEALTHY)
    assert reasons(Evidence(failed.without(request="chatcmpl-1").lines + evidence.lines, evidence.responses)) == []


def test_a_waived_gate_and_an_unlisted_build_reconcile_and_say_so():
    def change(header):
        header["selftest"]["gates"]["sampling"], header["unlisted"] = "waived", True

    receipt = traced(HEALTHY).edited(change, kind="header").receipt()
    assert receipt["status"] == "reconciled"
    assert "waived" in receipt["notes"][0]
    assert "unlisted build" in receipt["notes"][1]


def test_a_anvil_tracer_that_gave_up_is_unknown():
    evidence = traced(HEALTHY, anvil=True)
    line = b'ANVIL_MARKER_TRACE {"schema":"marker-trace/v1","kind":"invalid","reason":"overflow"}\n'
    assert reasons(Evidence([*evidence.lines, line], evidence.responses)) == ["tracer_gave_up"]


@both_formats
@pytest.mark.parametrize(
    "fields",
    [
        {"token_ids": [1, 1, 101, 2]},
        {"token_ids": [1, 1, 101, 2], "finish_reason": "length"},
        {"token_ids": [1, 1, 101, 2, 9, 2], "finish_reason": "abort"},
        {"stop_reason": 2},
        {"finish_reason": "content_filter"},
    ],
)
def test_a_response_must_end_where_the_engine_stops(anvil, fields):
    assert reasons(traced("r r X! a $ a", anvil).with_response(choice(**fields))) == ["stop_mismatch"]


@pytest.mark.parametrize(
    ("fields", "by"),
    [
        ({"stop_reason": "a"}, "stop_string"),
        ({"finish_reason": "abort"}, "abort"),
        ({"finish_reason": "repetition"}, "repetition"),
    ],
)
def test_some_endings_are_taken_on_the_responses_word(fields, by):
    entry = traced(HEALTHY).with_response(choice(token_ids=[1, 1, 101, 2], **fields)).entry()
    assert (entry["status"], entry["ended"]) == ("reconciled", {"by": by, "proof": "response"})


def test_both_length_caps_are_proved():
    assert traced("r r X! a a", max_tokens=4).entry()["ended"] == {"by": "max_tokens", "proof": "trace"}
    capped = traced("r r X! a a", max_tokens=4).edited(lambda r: r.update(max_tokens=50, max_length=5), kind="request")
    assert capped.entry()["ended"] == {"by": "max_model_len", "proof": "trace"}


@both_formats
def test_another_runs_response_is_unknown(anvil):
    evidence = traced(HEALTHY, anvil)
    assert reasons(Evidence(evidence.lines, traced("r a X a $").responses)) == ["sequence_mismatch"]
    assert reasons(Evidence(evidence.lines, traced(HEALTHY, prompt="r O").responses)) == ["prompt_mismatch"]


def test_a_response_matches_on_its_whole_id():
    assert reasons(Evidence(traced(HEALTHY, id="chatcmpl-12").lines, traced(HEALTHY).responses)) == [
        "no_matching_trace"
    ]


def test_twins_with_one_id_are_ambiguous_even_if_one_is_damaged():
    twins = traced(HEALTHY) + traced("r r X a $", serial=2, budget=9)
    assert reasons(twins) == ["ambiguous_request"]
    assert reasons(twins.without(serial=1, kind="request")) == ["ambiguous_request"]
    assert reasons(twins.without(serial=1, request="chatcmpl-1")) == ["ambiguous_request"]


def test_anvil_matches_in_order_and_does_not_merge_identical_responses():
    twins = traced(HEALTHY, True) + traced("r r X a $", True, serial=2, budget=9)
    assert [entry["closes"][0]["verdict"] for entry in twins.receipt()["requests"]] == ["forced", "sampled"]
    assert reasons(Evidence(twins.lines, twins.responses[1:])) == ["ambiguous_request"]


def test_a_response_without_its_id_matches_by_content_if_only_one_fits():
    def anonymous(evidence):
        return Evidence(evidence.lines, evidence.responses[:1]).with_response(lambda response: response.pop("id"))

    assert verdicts(anonymous(traced(HEALTHY) + traced("r X a $", id="b", serial=2))) == [(2, "forced")]
    twins = traced(HEALTHY) + traced("r r X a $", id="b", serial=2, budget=9)
    assert reasons(anonymous(twins)) == ["ambiguous_request"]
    assert reasons(anonymous(twins.without(serial=1, kind="request"))) == ["ambiguous_request"]


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        (lambda r: (r.pop("id"), r.pop("prompt_token_ids")), "missing_field", "Keep the response's id"),
        (choice(token_ids=[1, True]), "malformed_response", "token_ids"),
        (choice(token_ids=[1.0]), "malformed_response", "token_ids"),
        (choice(finish_reason=None), "incomplete_response", "finish_reason"),
        (lambda r: r.update(usage={"completion_tokens": 6}), "contradictory_response", "usage"),
        (lambda r: (r.clear(), r.update(error={"message": "too long"})), "request_refused", "too long"),
    ],
)
def test_a_response_that_cannot_be_judged_names_the_cause(change, code, named):
    evidence = traced(HEALTHY).with_response(change)
    assert reasons(evidence) == [code]
    assert named in message(evidence)


@pytest.mark.parametrize(
    ("change", "named"),
    [(lambda r: r.pop("prompt_token_ids"), "prompt_token_ids"), (choice(token_ids=None), "return_token_ids")],
)
def test_the_first_rules_need_every_token_id(change, named):
    (reason,) = traced(HEALTHY).with_response(change).entry(rules="stop-aware/1")["reasons"]
    assert reason["code"] == "missing_field"
    assert named in reason["message"]


def test_a_newer_format_asks_for_an_upgrade():
    evidence = traced(HEALTHY)
    lines = [records.seal(line[:-10].replace(b"/1 ", b"/2 ", 1)) for line in evidence.lines]
    assert reasons(Evidence(lines, evidence.responses)) == ["unsupported_format"]


def only_sure_verdicts(evidence):
    return [[close["verdict"] for close in entry["closes"]] for entry in evidence.receipt()["requests"]]


def test_in_anvil_a_refused_request_takes_no_place_in_the_order():
    evidence = traced(HEALTHY, True) + traced("r X a $", True, serial=2)
    refused = Evidence(evidence.lines, [{"error": {"message": "too long"}}, *evidence.responses])
    assert only_sure_verdicts(refused) == [[], ["forced"], ["sampled"]]


def test_in_anvil_twins_get_no_verdict_when_the_order_is_in_doubt():
    forced, sampled = traced(HEALTHY, True), traced("r r X a $", True, serial=2, budget=9)
    refused = Evidence([], [{"error": {"message": "an engine fault"}}])
    assert only_sure_verdicts(refused + forced + sampled) == [[], ["unknown"], ["unknown"]]
    assert only_sure_verdicts(forced + forced + sampled) == [["unknown"]] * 3  # a restart that looks like a copy
    lost = Evidence([], forced.responses)
    second_start = traced("r r X a $", True, budget=9) + traced(HEALTHY, True, serial=2)
    assert only_sure_verdicts(forced + lost + second_start) == [["unknown"]] * 4


@pytest.mark.parametrize(
    "rest",
    [
        b'{"schema":"marker-trace/v1","kind":"gpu_selftest","passed":false,"ste',
        b'{"schema":"marker-trace/v1","kind":"inv',
        b"null",
    ],
)
def test_a_cut_anvil_line_that_may_have_been_a_failure_is_unknown(rest):
    evidence = traced(HEALTHY, True)
    assert reasons(Evidence([*evidence.lines, b"ANVIL_MARKER_TRACE " + rest], evidence.responses)) == [
        "malformed_record"
    ]


@pytest.mark.parametrize(("prompts", "n"), [(1, 4), (2, 2), (4, 1), (2, 3)])
def test_each_choice_of_a_completion_finds_its_own_trace(prompts, n):
    names = [f"{f'{i % n}_' * (n > 1)}cmpl-1-{i // n}" for i in range(prompts * n)]
    each = [traced("r " * i + "X a $", id=name, serial=i + 1, budget=None) for i, name in enumerate(names)]
    choices = [
        {"index": i, "text": "", "token_ids": ids("r " * i + "X a $"), "finish_reason": "stop"}
        for i in range(len(names))
    ]
    evidence = Evidence(
        sum(each, Evidence([], [])).lines, [{"id": "cmpl-1", "prompt_token_ids": ids("O"), "choices": choices}]
    )
    assert only_sure_verdicts(evidence) == [["sampled"]] * len(names)


@pytest.mark.parametrize("spacing", [b"", b" "])
def test_a_token_id_out_of_range_is_malformed_however_the_commit_is_spaced(spacing):
    evidence = traced("r r X! a $ a", ranks=1)
    lines = [records.seal(line[:-10].replace(b"[9,2]", b"[9," + spacing + b"99999999999]")) for line in evidence.lines]
    assert reasons(Evidence(lines, evidence.responses)) == ["malformed_record"]


def test_a_rocm_run_reconciles_and_is_not_called_cuda_or_a_cpu():
    def on_rocm(header):
        header["device"]["type"] = header["selftest"]["device"] = "rocm"

    receipt = traced(HEALTHY).without(kind="selftest").edited(on_rocm, kind="header").receipt()
    assert (receipt["status"], receipt["servers"][0]["selftest_device"]) == ("reconciled", "rocm")
    assert receipt["notes"] == ["The selftest ran on ROCm, where markertrace is untested. This is not a CUDA run."]
