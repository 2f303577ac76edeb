"""What an input cannot tell is said, and is never taken for a no or for sameness."""

import copy
import shutil

import pytest

from markertrace.asked import asked_in
from tests.released.rig import BUNDLES, STORED, markertrace, read_json
from tests.report.pages import requests
from tests.studies.comparing import (
    FORCED,
    RUNS_ON,
    SAMPLED,
    UNOBSERVED,
    builds,
    compared,
    counts,
    receipt,
    receipt_with_requests,
    row,
    saved,
)


@pytest.fixture
def compare(tmp_path):
    return lambda a, b: compared(*saved(tmp_path, a, b))


def test_unknown_requests_are_counted_apart_and_never_as_not_forced(compare):
    found = compare(receipt(*[FORCED] * 20), receipt(*[FORCED] * 8, *[UNOBSERVED] * 12))

    assert counts(found, "forced") == [(20, 20), (8, 8)]
    assert counts(found, "unknown") == [(0, 20), (12, 20)]
    assert (row(found, "forced")["result"], row(found, "unknown")["result"]) == ("within_chance", "higher_in_b")
    assert any("leaves out 12 unknown requests" in each and "between 40% and 100%" in each for each in found["details"])


def test_a_real_gap_is_found_without_pairs(compare):
    found = compare(receipt(*[SAMPLED] * 12), receipt(*[FORCED] * 12))

    assert found["headline"] == "A and B differ: the budget forced more closes in B"
    assert row(found, "reasoning_tokens")["result"] == "higher_in_b"
    assert [row(found, "reasoning_tokens")[side]["median"] for side in "ab"] == [1, 2]


def test_a_gap_between_other_budgets_is_not_put_down_to_the_builds(compare):
    found = compare(receipt(*[SAMPLED] * 12, budget=40), receipt(*[FORCED] * 12))

    assert found["headline"].endswith("more closes in B, but they were sent different requests")


def test_a_small_gap_is_within_chance_and_a_rare_fault_is_still_named(compare):
    found = compare(receipt(*[FORCED] * 7, *[SAMPLED] * 5), receipt(RUNS_ON, *[FORCED] * 4, *[SAMPLED] * 7))

    assert found["result"] == "no_difference_found"
    assert found["details"][0].startswith("Only one side has missing_stop_token: 0 of 12 in A, and 1 of 12 in B.")


def test_too_few_requests_are_not_called_alike(compare):
    assert compare(receipt(FORCED, FORCED), receipt(SAMPLED, SAMPLED))["result"] == "too_few"


def test_responses_with_no_trace_do_not_count_as_free_of_a_finding(compare):
    found = compare(receipt(*[RUNS_ON] * 12), requests(*[FORCED] * 12).receipt(logs=None))

    assert counts(found, "missing_stop_token") == [(12, 12), (0, 0)]
    assert [each["name"] for each in found["measures"] if each["result"] != "not_compared"] == ["unknown"]
    assert found["details"][1].startswith("Found, but not compared: empty_answer, missing_stop_token.")
    assert not builds(found, "same")


def test_a_finding_that_a_release_did_not_know_is_not_compared_with_its_receipt(compare):
    found = compare(read_json(STORED / "receipts/reconciled.json"), receipt(*["r r X! $"] * 40, *[RUNS_ON] * 2))

    assert counts(found, "empty_answer") == [(0, 0), (40, 42)]
    assert counts(found, "missing_stop_token") == [(0, 2), (2, 42)]


def test_a_finding_that_needs_the_request_is_not_compared_without_it(compare):
    with_requests = receipt_with_requests([FORCED], seeds=[0])
    finding = {"code": "budget_not_received", "index": None, "message": "", "next_step": "", "evidence": {}}
    with_requests["requests"][0]["findings"].append(finding)

    assert counts(compare(with_requests, receipt(FORCED)), "budget_not_received") == [(1, 1), (0, 0)]


def test_an_unfinished_request_has_no_length(compare):
    cut_off = requests("r r r r", budget=9, max_tokens=99).without(kind="end").receipt(responses=None)
    found = compare(cut_off, receipt(FORCED))

    assert (row(found, "reasoning_tokens")["a"]["total"], counts(found, "unknown")[0]) == (0, (1, 1))
    assert any("(1 incomplete_trace)" in each for each in found["details"])


def test_a_receipt_with_no_request_says_why(compare):
    empty = requests(FORCED).receipt(responses=None, ids=["another"])
    found = compare(empty, receipt(FORCED))

    assert found["result"] == "not_compared"
    assert found["details"][0] == f"A holds no request. {empty['reasons'][0]['message']}"


def test_pairs_go_by_the_request_and_not_by_the_order(compare):
    a = receipt_with_requests([FORCED, SAMPLED, RUNS_ON], seeds=[0, 1, 2])
    b = receipt_with_requests([FORCED, FORCED, FORCED, SAMPLED], seeds=[2, 1, 0, 3])

    assert [(each["tokens"], each["parts_at"]) for each in compare(a, b)["pairs"]] == [
        ("same", None),
        ("parted", 1),
        ("parted", 4),
    ]


def test_tokens_past_the_stop_do_not_part_a_pair(compare):
    a, b = (receipt_with_requests([output], seeds=[0]) for output in (FORCED, f"{FORCED} a a"))

    assert [each["tokens"] for each in compare(a, b)["pairs"]] == ["same"]


def test_tokens_that_a_log_hides_are_not_called_the_same(compare):
    hidden = {"with_ids": False, "masked": True, "suffix": "0123abcd"}
    a, b = (receipt_with_requests([output], seeds=[0], **hidden) for output in (FORCED, "r a X! a $"))
    found = compare(a, b)

    assert [each["tokens"] for each in found["pairs"]] == ["not_kept"]
    assert any(each.startswith("The tokens of 1 pair could not be compared.") for each in found["limits"])


def test_receipts_without_requests_say_that_no_token_was_compared(compare):
    found = compare(receipt(FORCED), receipt(SAMPLED))

    assert found["pairs"] == []
    assert any("no tokens were compared" in each for each in found["limits"])


def test_a_release_a_topology_and_a_source_that_differ_are_named(compare):
    a, b = receipt(FORCED), receipt(FORCED, ranks=4)
    ((source, digest),) = a["servers"][0]["sources"].items()
    b["servers"][0] |= {"vllm": "0.34.0", "sources": {source: "1" * 64}}

    assert builds(compare(a, b), "differs") == {
        "vLLM": (["0.35.0"], ["0.34.0"]),
        "tp": (["2"], ["4"]),
        f"source of {source}": ([digest], ["1" * 64]),
    }


def test_hashes_that_only_one_of_a_sides_servers_has_are_not_called_the_same(compare):
    a = receipt(FORCED, (FORCED, {"engine": "4567abcd"}))
    b = copy.deepcopy(a)
    b["servers"][1]["sources"] = None

    assert builds(compare(a, b), "not_recorded")["source hashes"] == (["recorded"], [])


def test_a_server_that_served_none_of_the_requests_is_no_part_of_the_build(compare):
    a = receipt(FORCED)
    b = a | {"servers": [*a["servers"], a["servers"][0] | {"engine": "4567abcd", "vllm": "0.24.0"}]}

    assert builds(compare(a, b), "differs") == {}


BODY = {"messages": [{"role": "user", "content": "Hi."}], "temperature": 1, "seed": 3}


@pytest.mark.parametrize(
    "change", [{"model": "b"}, {"request_id": "x"}, {"temperature": 1.0}, {"n": 1}, {"stop": None}]
)
def test_a_label_or_a_spelling_makes_no_other_request(change):
    assert asked_in(BODY | change) == asked_in(BODY)


@pytest.mark.parametrize(
    "change", [{"seed": 4}, {"seed": None}, {"top_p": 0.5}, {"thinking_token_budget": 0}, {"messages": ["Hi!" * 50]}]
)
def test_a_prompt_a_seed_or_a_setting_makes_another_request(change):
    assert asked_in(BODY | change) != asked_in(BODY)


def test_requests_that_share_their_luck_are_one_draw():
    def draw(choice=0, **change):
        return asked_in(BODY | change).draw(choice)

    assert draw() == draw(thinking_token_budget=9, max_tokens=99) == draw(seed=2, choice=1)
    assert draw(temperature=0) == draw(temperature=0, seed=8)
    assert len({draw(), draw(seed=0), draw(messages=["Other."])} - {None}) == 3
    assert draw(seed=None) is draw(seed=-1) is None


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (STORED / "missing.json", "No such file"),
        (STORED / "receipts/rows.jsonl", "is not a receipt"),
        (BUNDLES / "private/run.json", "is not a receipt"),
        (BUNDLES / "qualified", "has no receipt of its own"),
    ],
)
def test_what_is_no_receipt_is_refused_and_no_page_is_left(tmp_path, path, cause):
    said = markertrace("compare", BUNDLES / "private", path, "--output", tmp_path / "page.html", exit_code=2)

    assert cause in said and path.name in said
    assert not (tmp_path / "page.html").exists()


def test_a_changed_bundle_is_refused(tmp_path):
    changed = shutil.copytree(BUNDLES / "private", tmp_path / "changed")
    (changed / "requests/001-roomy.json").write_text("{}")

    assert "001-roomy.json" in markertrace("compare", BUNDLES / "private", changed, exit_code=1)


def test_a_page_is_never_overwritten(tmp_path):
    (tmp_path / "page.html").write_text("mine")
    said = markertrace("compare", *[BUNDLES / "private"] * 2, "--output", tmp_path / "page.html", exit_code=2)

    assert "already exists" in said
    assert (tmp_path / "page.html").read_text() == "mine"
