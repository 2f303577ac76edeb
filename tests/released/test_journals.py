"""Every event of a release's journals loads, and means what it meant."""

import json

import pytest

from tests.released.rig import BUNDLES, copy_bundle, differences, failed_swaps_site, fill_in, markertrace, read_json

JOURNALS = ("private", "old-format", "qualified", "failed")
#: Every tag that the release could write to a journal.
EVENT_TAGS = {
    "begun",
    "phase",
    "started",
    "ran",
    "check",
    "seen",
    "marked",
    "sending",
    "replied",
    "untraced",
    "judged",
    "examined",
    "skipped",
    "noted",
    "stopped",
    "vacated",
    "incumbent",
}


def unsealed_copy(name):
    """As a kill just before the sealing would have left it."""
    bundle = copy_bundle(name)
    for derived in ("SHA256SUMS", "manifest.json", "README.md", "run.json", "restoration.json"):
        (bundle / derived).unlink(missing_ok=True)
    return bundle


def test_the_journals_hold_every_event_tag():
    lines = [line for name in JOURNALS for line in (BUNDLES / name / "journal.jsonl").read_text().splitlines()]
    assert {json.loads(line)["event"] for line in lines} == EVENT_TAGS


@pytest.mark.parametrize("name", ["private", "old-format", "qualified"])
def test_a_journal_gives_the_outcome_that_the_release_drew_from_it(name):
    bundle = unsealed_copy(name)
    markertrace("restore", bundle)
    markertrace("bundle", "verify", bundle)

    stored, now = read_json(BUNDLES / name / "run.json"), read_json(bundle / "run.json")
    # A run that `restore` finishes counts as killed. So it has failed, and it qualifies nothing.
    stored["status"] = "failed"
    if name == "qualified":
        stored["answer"] = "unknown"
    assert now["stopped"].pop()["code"] == "killed"
    assert differences(stored, now) == []
    assert set(stored["notes"]) <= set(now["notes"])


def test_a_failed_runs_journal_gives_its_failures():
    bundle = unsealed_copy("failed")
    with failed_swaps_site():
        markertrace("restore", bundle, "--swap", "swap.toml")

    stored, now = read_json(BUNDLES / "failed/run.json"), read_json(bundle / "run.json")
    assert now["stopped"].pop()["code"] == "killed"
    assert now["restoration"]["operational"] == "restored"
    del stored["restoration"]
    assert differences(stored, now) == []


def test_an_event_with_an_unknown_tag_is_not_passed_over():
    """Otherwise the tests above would hold for a tag that was renamed."""
    bundle = unsealed_copy("old-format")
    fill_in(bundle / "journal.jsonl", {'"event":"marked"': '"event":"misspelt"'})
    assert "journal.jsonl" in markertrace("restore", bundle, exit_code=1)
