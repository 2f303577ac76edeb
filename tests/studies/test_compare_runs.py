"""`compare` on the bundles of real servers: recorded ones, fresh ones, and a release's."""

import itertools

import pytest

from tests.released.rig import BUNDLES, STORED, markertrace, read_json
from tests.studies import eos_runs
from tests.studies.comparing import builds, compared, counts, row
from tests.studies.eos_runs import SEEDS, TURN_START_ID, UNSEEDED

REQUESTS = SEEDS + 1 + UNSEEDED


@pytest.fixture(
    scope="module", params=["recorded", pytest.param("fresh", marks=[pytest.mark.server, pytest.mark.slow])]
)
def runs(request, recorded_runs, tmp_path_factory):
    if request.param == "recorded":
        return recorded_runs
    folder = tmp_path_factory.mktemp("fresh")
    eos_runs.run_all(folder)
    return folder


def test_the_missing_stop_token_shows_before_the_patch_and_not_after(runs):
    found = compared(runs / "stock", runs / "patched")

    assert found["headline"] == "A and B differ: missing_stop_token is more common in A"
    assert counts(found, "missing_stop_token") == [(REQUESTS, REQUESTS), (0, REQUESTS)]
    assert [each["name"] for each in found["measures"] if each["result"] != "within_chance"] == ["missing_stop_token"]
    differing = builds(found, "differs")
    assert differing["patches"] == (["none"], ["eos-override"])
    assert "source of vllm/config/model.py" in differing
    assert builds(found, "same")["vLLM"][0] and not builds(found, "not_recorded")


def test_each_seeded_pair_parts_where_the_patched_server_stopped(runs):
    pairs = [each for each in compared(runs / "stock", runs / "patched")["pairs"] if each["sampling"] != "unseeded"]

    assert len(pairs) == SEEDS + 1
    for pair in pairs:
        (response,) = (runs / "patched/responses").glob(f"*-{pair['b']['name']}.json")
        tokens = read_json(response)["choices"][0]["token_ids"]
        assert (pair["parts_at"], pair["before"]) == (len(tokens), tokens[-4:])
        assert (pair["a"]["then"][0], pair["b"]["then"]) == (TURN_START_ID, [])


def test_two_runs_of_one_build_do_not_differ(runs):
    found = compared(runs / "stock", runs / "stock-again")

    assert found["result"] == "no_difference_found"
    assert {each["result"] for each in found["measures"]} == {"within_chance"}
    assert {each["result"] for each in found["builds"]} == {"same"}
    assert {each["tokens"] for each in found["pairs"] if each["sampling"] != "unseeded"} == {"same"}
    assert "parted" in {each["tokens"] for each in found["pairs"] if each["sampling"] == "unseeded"}
    assert "can miss a fault that comes up to 17% of the time" in found["details"][2]


def test_two_sweeps_pair_each_streamed_choice_and_count_each_seed_once(runs):
    found = compared(runs / "stock-sweep", runs / "patched-sweep")

    assert found["headline"] == "A and B differ: missing_stop_token is more common in A"
    assert counts(found, "missing_stop_token") == [(32, 32), (0, 32)]
    assert len({each["a"]["name"] for each in found["pairs"] if each["a"]["name"] == each["b"]["name"]}) == 32
    assert {(each["a"]["then"][0], len(each["b"]["then"])) for each in found["pairs"]} == {(TURN_START_ID, 0)}
    # The second choice of seed 7 draws with seed 8.
    assert any("leaves 9 in A and 9 in B" in each for each in found["limits"])
    assert row(found, "missing_stop_token")["p"] == pytest.approx(2 / 2**9)


def test_the_terminal_leads_with_the_answer(recorded_runs):
    lines = markertrace("compare", recorded_runs / "patched", recorded_runs / "stock").splitlines()

    assert lines[:2] == [
        "A and B differ: missing_stop_token is more common in B.",
        "  Beyond chance, missing_stop_token is more common in B: 0 of 16 in A, and 16 of 16 in B.",
    ]
    cells = [" ".join(line.split()) for line in lines]
    assert "patches eos-override none" in cells
    assert "missing_stop_token 0 of 16, 0% (0% to 21%) 16 of 16, 100% (79% to 100%) higher in B (p<0.0001)" in cells


@pytest.mark.parametrize("a", ["stock", "stock/receipts/receipt.json"])
def test_a_bare_receipt_pairs_by_the_hashes_of_its_requests(recorded_runs, a):
    of_bundles = compared(recorded_runs / "stock", recorded_runs / "patched")
    found = compared(recorded_runs / a, recorded_runs / "patched/receipts/receipt.json")

    assert [each["parts_at"] for each in found["pairs"]] == [each["parts_at"] for each in of_bundles["pairs"]]
    assert (found["headline"], found["builds"]) == (of_bundles["headline"], of_bundles["builds"])
    assert "no prompts, seeds or temperatures" in found["limits"][0]


RELEASED = [
    *(BUNDLES / name for name in ("failed", "old-format", "private", "published")),
    *(STORED / f"receipts/{name}.json" for name in ("logs-only", "reconciled", "unknown")),
]


def test_all_that_a_release_stored_can_be_compared_and_none_is_large_enough_to_differ(tmp_path):
    for number, (a, b) in enumerate(itertools.pairwise([*RELEASED, RELEASED[0]])):
        printed = markertrace("compare", a, b, "--output", tmp_path / f"{number}.html")
        assert not printed.startswith("A and B differ")
        assert printed.partition(".\n")[0] in (tmp_path / f"{number}.html").read_text()


def test_a_released_bundle_has_its_source_hashes_in_its_logs_and_its_receipt_has_none():
    of_bundles = compared(BUNDLES / "private", BUNDLES / "published")
    of_receipt = compared(BUNDLES / "private", BUNDLES / "published/receipts/receipt.json")

    assert any(name.startswith("source of vllm/") for name in builds(of_bundles, "same"))
    assert not any(name.startswith("source") for name in builds(of_receipt, "same"))
    assert builds(of_receipt, "not_recorded")["source hashes"] == (["recorded"], [])
    assert of_receipt["details"][-1] == "The builds are not fully recorded, so they may differ."


def test_the_older_format_records_no_build():
    found = compared(BUNDLES / "old-format", BUNDLES / "old-format")

    assert {"vLLM", "patches", "model", "tp", "source hashes"} <= builds(found, "not_recorded").keys()
    assert "A and B are the very same receipt." in found["details"]


def test_a_failed_request_and_an_unknown_one_are_in_the_answer():
    found = compared(BUNDLES / "private", BUNDLES / "failed")

    said = " ".join(found["details"])
    assert "No figure includes 1 request of B that failed or went unanalyzed." in said
    assert "No figure includes 1 request of A with no partner (1 forced)." in said
    assert "leaves out 1 unknown request (1 no_matching_trace)" in said
    assert row(found, "forced")["result"] == "not_compared"


def test_requests_that_differ_are_named_as_a_possible_cause(recorded_runs):
    found = compared(recorded_runs / "stock", BUNDLES / "private")

    assert (found["basis"], found["pairs"]) == ("all", [])
    (sentence,) = (each for each in found["details"] if each.startswith("The requests differ in"))
    assert "their prompts" in sentence and "thinking_token_budget (5 in A; 5, 40 in B)" in sentence
