"""Which known fault of the V1 runner a finding names. tests/releases/test_v1_serving.py has them on real servers."""

import pytest

from markertrace.analyzers.findings.finding import REPORT_IT
from markertrace.format.bodies import StoreRow
from tests.conftest import ROOT
from tests.traces import traced

NO_BUDGET = {"prompt": "a", "budget": None}
PHRASE = {"forced_end": "p X"}
#: Each fault, an output that has it, and the releases that it is named on.
EXAMPLES = [
    ("reopened_after_forced_close", "r r X! a O r r r", {}, [24]),
    ("reopened_and_closed_at_once", "r r X! a O X! a $", {}, [25]),
    ("reopened_after_natural_close", "r X a O r r r", {}, [24, 25]),
    ("phrase_after_natural_close", "r X a p! X! a $", PHRASE, range(24, 34)),
]


def on(evidence, releases, runner="v1", drafts=0, patches=()):
    def describe(header):
        header.update(runner=runner, releases=releases, unlisted=not releases, patches=list(patches))
        header["topology"]["drafts"] = drafts

    return evidence.edited(describe, kind="header")


def with_stores(evidence, **fields):
    def change(rows):
        rows[:] = [StoreRow(*row)._replace(**fields) for row in rows]

    return evidence.edited(change, kind="stores")


def finding_of(evidence):
    (finding,) = [f for f in evidence.entry()["findings"] if f["code"] in ("force_not_due", "budget_not_applied")]
    return finding


def named(evidence):
    finding = finding_of(evidence)
    fault = finding["evidence"].get("known_fault")
    assert (fault is None) == (finding["next_step"] == REPORT_IT)
    return fault


@pytest.mark.parametrize(("fault", "output", "details", "minors"), EXAMPLES)
def test_a_fault_is_named_on_the_releases_that_have_it(fault, output, details, minors):
    evidence = traced(output, **details)
    found = {minor: named(on(evidence, [f"0.{minor}.0"])) for minor in range(24, 34)}
    otherwise = {minor: "state_shared_after_swap" if minor <= 27 else None for minor in found}
    assert found == otherwise | dict.fromkeys(minors, fault)
    assert named(on(evidence, [])) == fault
    assert named(on(evidence, [f"0.{minors[-1]}.0"], runner="v2", drafts=3)) is None
    assert f"`{fault}`" in (ROOT / "docs/reference/findings.md").read_text()


def test_a_budget_that_another_request_left_on_a_row_is_named_on_every_release():
    evidence = traced("a X! a $", **NO_BUDGET)
    builds = [on(evidence, [f"0.{minor}.0"]) for minor in range(24, 34)]
    assert list(map(named, builds)) == ["state_on_swapped_row"] * 4 + ["state_on_vacated_row"] * 6
    assert named(on(evidence, [])) == "state_on_swapped_row"
    assert named(on(evidence, ["0.33.0"], runner="v2", drafts=3)) is None
    for build in builds:
        assert "0.28 or later with VLLM_USE_V2_MODEL_RUNNER=1" in finding_of(build)["next_step"]
        assert f"`{named(build)}`" in (ROOT / "docs/reference/findings.md").read_text()


def victim():
    """It has no budget, and nor has the state on its row."""
    return with_stores(traced("a X! a $", **NO_BUDGET), budget=-1)


@pytest.mark.parametrize(
    "evidence", [victim(), traced("r r r r X! a $"), traced("r X! a $"), traced("r r X! a X! $")], ids=range(4)
)
def test_the_patch_is_named_only_for_a_build_that_drafts_and_needs_it(evidence):
    assert "Apply the budget-row patch" in finding_of(on(evidence, ["0.24.0"], drafts=3))["next_step"]
    assert named(on(evidence, ["0.31.0", "0.32.0"], drafts=3)) == "store_on_first_row"
    assert named(on(evidence, ["0.31.0"])) is None
    assert named(on(evidence, ["0.32.0"], drafts=3)) is None
    assert named(on(evidence, ["0.31.0"], drafts=3, patches=["budget-row"])) is None
    otherwise = None if evidence.entry()["budget"] is None else "state_shared_after_swap"
    assert named(on(evidence, [], drafts=3, patches=["my-budget-row"])) == otherwise
    assert named(on(evidence, ["0.31.0"], drafts=3, runner="v2")) is None


def all_named(evidence):
    found = finding_of(evidence)
    assert found["next_step"].count("On the V1 runner") == 1 + len(found["evidence"].get("also_fits", []))
    return [found["evidence"]["known_fault"], *found["evidence"].get("also_fits", [])]


@pytest.mark.parametrize("output", ["r r r r X! a $", "r X! a $"], ids=["late", "early"])
def test_a_budget_that_a_swap_may_have_shared_is_named_with_or_without_the_patch(output):
    evidence, swap = traced(output), "state_shared_after_swap"
    assert all_named(on(evidence, ["0.27.1"])) == [swap]
    assert all_named(on(evidence, ["0.24.0"], drafts=3)) == ["store_on_first_row", swap]
    assert all_named(on(evidence, ["0.24.0"], drafts=3, patches=["budget-row"])) == [swap]
    assert named(on(evidence, ["0.28.0"])) is None


def test_a_late_first_close_is_put_down_to_chunked_prefill_only_with_drafts():
    evidence, late = traced("r X! a $", budget=0), "late_after_chunked_prefill"
    assert all_named(on(evidence, ["0.33.0"], drafts=3)) == [late]
    assert all_named(on(evidence, ["0.31.0"], drafts=3)) == ["store_on_first_row", late]
    assert named(on(evidence, ["0.33.0"])) is None
    assert named(on(evidence, ["0.33.0"], drafts=3, runner="v2")) is None


def test_a_state_is_described_by_what_it_holds():
    assert finding_of(victim())["message"].endswith("Its state held no budget.")
    assert "held budget 2, the last open at position" in finding_of(traced("r X! a $"))["message"]


def test_the_patch_is_not_named_where_it_cannot_help():
    after_a_draft = with_stores(victim(), row=1, rows_kept=2)
    budget_never_called = traced("r r r r X a $", quiet="S")
    for evidence in (after_a_draft, budget_never_called):
        assert named(on(evidence, ["0.31.0"], drafts=3)) is None


def test_a_store_before_the_budget_ran_out_is_not_the_missed_close():
    assert named(on(traced("r X p! X! a $", budget=9, **PHRASE), ["0.33.0"])) is None


def test_a_header_with_releases_that_are_no_versions_is_read():
    assert named(on(traced("r r r r X! a $"), ["", "0." + "9" * 5000 + "."], drafts=3)) == "store_on_first_row"
