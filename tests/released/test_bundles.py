"""A release's bundles verify, replay, report and publish."""

import hashlib
import re
from pathlib import Path

import pytest

from tests.released.rig import BUNDLES, STORED, copy_bundle, fill_in, markertrace

STORED_SHA256 = "c356dff4263ad539fffdd09fc76abdac294b4fc8d11b1e13244fee3111248936"
NAMES = ("private", "published", "old-format", "failed", "qualified", "promoted")
#: For each analysis in turn, the verdict of each close.
VERDICTS = {
    "private": ["27:sampled", "6:forced"],
    "published": ["27:sampled", "6:forced"],
    "old-format": ["2:forced", "4:sampled", "2:unknown", "4:unknown"],
    "failed": ["27:unknown"],
}


def test_no_stored_file_was_edited():
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(STORED).as_posix() for path in STORED.rglob("*") if path.is_file()):
        digest.update(f"\0{name}\0".encode() + (STORED / name).read_bytes())
    assert digest.hexdigest() == STORED_SHA256, "Put the stored files back, and change the code that reads them."


@pytest.mark.parametrize("name", NAMES)
def test_a_bundle_verifies(name):
    sums = (BUNDLES / name / "SHA256SUMS").read_bytes()
    assert hashlib.sha256(sums).hexdigest() in markertrace("bundle", "verify", BUNDLES / name)


def test_a_change_to_an_added_file_is_found():
    bundle = copy_bundle("promoted")
    fill_in(bundle / "reviews/review.md", {"passed": "failed"})
    assert "reviews/review.md" in markertrace("bundle", "verify", bundle, exit_code=1)


@pytest.mark.parametrize("name", VERDICTS)
def test_a_bundle_replays_to_its_verdicts(name):
    printed = markertrace("bundle", "replay", BUNDLES / name)
    assert re.findall(r"\d+:(?:forced|sampled|unknown)", printed) == VERDICTS[name]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("private", ["three-budgets", "chatcmpl-roomy", "chatcmpl-tight"]),
        ("published", ["three-budgets", "public"]),
        ("old-format", ["marker-trace/v1", "stop-aware/1", "exact/1", "sequence_mismatch"]),
        ("failed", ["no_matching_trace", "EngineCore died"]),
        ("qualified", ["small-qualify", "preflight", "capacity", "quality"]),
        ("promoted", ["small-qualify", "no_matching_trace"]),
    ],
)
def test_a_bundle_is_reported(name, shown):
    markertrace("report", BUNDLES / name, "--output", "page.html")
    page = Path("page.html").read_text()
    assert [text for text in shown if text not in page] == []


@pytest.mark.parametrize("name", ["private", "old-format", "failed"])
def test_a_bundle_is_published_without_its_private_values(name):
    markertrace("bundle", "publish", BUNDLES / name, "--out", "public")
    printed = markertrace("bundle", "replay", "public")
    assert re.findall(r"\d+:(?:forced|sampled|unknown)", printed) == VERDICTS[name]

    everything = "".join(path.read_text() for path in Path("public").rglob("*") if path.is_file())
    private = ["example-host", "markertrace-example", "incumbent-1", "chatcmpl-roomy"]
    assert [text for text in private if text in everything] == []


def test_a_bundle_with_additions_takes_one_more():
    bundle = copy_bundle("promoted")
    Path("review.md").write_text("A second look.\n")
    markertrace("bundle", "add", bundle, "review.md")
    markertrace("bundle", "verify", bundle)
    assert (bundle / "reviews/review.2.md").read_text() == "A second look.\n"
    assert (bundle / "SHA256SUMS").read_text().startswith((BUNDLES / "promoted/SHA256SUMS").read_text())
