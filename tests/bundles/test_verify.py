import json
import os
import shutil
import subprocess

import pytest

from markertrace.analyzers.analysis import analyzer_sha256
from markertrace.bundles import seal
from markertrace.bundles.manifest import names_in
from markertrace.bundles.replay import receipt_of
from markertrace.bundles.verify import verify
from markertrace.files import sha256_of
from tests.plans.rig import markertrace
from tests.plans.standin import DEMO


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "bundle")


def write_sums_afresh(bundle):
    names = sorted(names_in(bundle) - {"SHA256SUMS"})
    (bundle / "SHA256SUMS").write_text("".join(f"{sha256_of(bundle / name)}  {name}\n" for name in names))


def reseal(bundle, change=lambda manifest: None):
    """As a forger would: every hash is right."""
    manifest = json.loads((bundle / "manifest.json").read_bytes())
    for entry in manifest["files"]:
        entry["sha256"] = sha256_of(bundle / entry["path"])
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    write_sums_afresh(bundle)


def sha256sum_accepts(bundle):
    return subprocess.run(["sha256sum", "--strict", "--quiet", "-c", "SHA256SUMS"], cwd=bundle).returncode == 0


@pytest.mark.parametrize("afresh", [False, True])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda bundle: (bundle / "run.json").write_text("{}"), "changed: run.json"),
        (lambda bundle: (bundle / "logs/trace.log").unlink(), "missing: logs/trace.log"),
        (lambda bundle: (bundle / "logs/more.log").touch(), "added: logs/more.log"),
    ],
)
def test_a_changed_missing_or_added_file_is_named(bundle, damage, words, afresh):
    damage(bundle)
    if afresh:
        write_sums_afresh(bundle)
    for command in ("verify", "replay", "publish"):
        code, printed = markertrace("bundle", command, bundle)
        assert code == 1 and words in printed


@pytest.mark.parametrize("name", ["logs", "logs/trace.log", "manifest.json", "SHA256SUMS"])
def test_a_link_is_not_followed_even_to_the_right_bytes(bundle, name):
    (bundle / name).rename(bundle.parent / "outside")
    (bundle / name).symlink_to(bundle.parent / "outside")
    assert markertrace("bundle", "verify", bundle)[0] == 1


def test_a_pipe_is_not_opened(bundle):
    (bundle / "run.json").unlink()
    os.mkfifo(bundle / "run.json")
    assert "not a plain file: run.json" in markertrace("bundle", "verify", bundle)[1]


@pytest.mark.parametrize("path", ["../outside", "{folder}/outside", "logs/../../outside", "-", "logs"])
def test_an_analysis_reads_only_the_bundles_own_files(bundle, path):
    shutil.copy(bundle / "logs/trace.log", bundle.parent / "outside")
    reseal(bundle, lambda manifest: manifest["analyses"][0].update(logs=[path.format(folder=bundle.parent)]))
    assert markertrace("bundle", "replay", bundle)[0] == 1


def test_no_code_in_a_bundle_is_run(bundle):
    names = [f"{module}.py" for module in ("json", "orjson", "zlib", "array", "difflib")]
    for name in names:
        (bundle / name).write_text(f"open({str(bundle.parent / 'ran')!r}, 'w')")
    entries = [{"path": name, "role": "other", "sha256": sha256_of(bundle / name), "bytes": 1} for name in names]
    reseal(bundle, lambda manifest: manifest["files"].extend(entries))
    assert markertrace("bundle", "replay", bundle)[0] == 0 and not (bundle.parent / "ran").exists()


def test_a_receipt_that_its_evidence_does_not_bear_out_fails_the_replay(bundle):
    receipt = bundle / "receipts/receipt.json"
    receipt.write_bytes(receipt.read_bytes().replace(b'"sampled"', b'"forced"'))
    reseal(bundle)
    assert markertrace("bundle", "verify", bundle)[0] == 0
    code, printed = markertrace("bundle", "replay", bundle)
    assert code == 1 and "27:forced" in printed and "27:sampled" in printed


def with_one_response_twice(bundle, edit_receipt):
    """As a faulty analyzer might have sealed it: the first response is there twice, and both have its verdict."""
    receipt = json.loads((bundle / "receipts/receipt.json").read_bytes())
    receipt["requests"][1] = receipt["requests"][0]
    edit_receipt(receipt)
    (bundle / "receipts/receipt.json").write_text(json.dumps(receipt))
    shutil.copy(bundle / "responses/001-budget-5.json", bundle / "responses/002-budget-40.json")
    reseal(bundle, lambda manifest: manifest["analyses"][0].update(requests=[]))


def test_a_correction_is_named_and_is_still_no_match(bundle):
    with_one_response_twice(bundle, lambda receipt: receipt.update(analyzer_sha256="0" * 64))
    code, printed = markertrace("bundle", "replay", bundle)
    assert code == 1 and "because of a correction" in printed and "the same verdicts" not in printed
    assert printed.count("was sealed as [reconciled 6:forced]") == printed.count("as ambiguous_request: ") == 2
    assert "#1 (" in printed and "#2 (" in printed and "#3" not in printed


def test_a_trace_that_no_longer_matches_is_a_correction_too(bundle):
    response = bundle / "responses/003-budget-26.json"
    response.write_text(json.dumps(json.loads(response.read_bytes()) | {"id": "chatcmpl-another"}))
    receipt = bundle / "receipts/receipt.json"
    receipt.write_text(json.dumps(json.loads(receipt.read_bytes()) | {"analyzer_sha256": "0" * 64}))
    reseal(bundle)
    code, printed = markertrace("bundle", "replay", bundle)
    assert code == 1 and "correction" in printed and "as no_matching_trace: " in printed


@pytest.mark.parametrize(
    "edit",
    [
        lambda receipt: receipt.update(analyzer_sha256=analyzer_sha256()),
        lambda receipt: receipt["requests"][2]["closes"][0].update(verdict="sampled"),
        lambda receipt: receipt["requests"].pop(),
        lambda receipt: receipt["reasons"].append({"code": "past_limit", "message": ""}),
        lambda receipt: receipt["requests"][0].update(status="unknown", closes=[]),
    ],
    ids=["the same analyzer", "another verdict", "another count", "a reason of the whole", "no verdict to lose"],
)
def test_no_other_difference_is_called_a_correction(bundle, edit):
    with_one_response_twice(bundle, lambda receipt: [receipt.update(analyzer_sha256="0" * 64), edit(receipt)])
    code, printed = markertrace("bundle", "replay", bundle)
    assert code == 1 and "Try the revision" in printed and "correction" not in printed


def test_a_receipt_is_the_same_wherever_the_bundle_lies(bundle, tmp_path):
    [analysis] = verify(bundle).analyses
    for name in (analysis.responses[0], analysis.requests[1], *analysis.logs):
        (bundle / name).write_text("{ not what it should be")
    receipt = receipt_of(bundle, analysis)
    assert b"trace.log" in receipt or b"001-budget-5.json" in receipt
    assert receipt_of(bundle.rename(tmp_path / "elsewhere"), analysis) == receipt


def test_an_addition_that_cannot_reach_the_disk_leaves_the_seal_as_it_was(bundle, monkeypatch):
    def fail(path):
        raise OSError("the disk is full")

    before = {name: (bundle / name).read_bytes() for name in names_in(bundle)}
    monkeypatch.setattr(seal, "sync", fail)
    with pytest.raises(OSError, match="full"):
        seal.add(bundle, "reviews/review.md", "review", b"text")
    assert {name: (bundle / name).read_bytes() for name in names_in(bundle)} == before


def test_what_is_added_stands_beside_what_was_there(bundle):
    before = {name: (bundle / name).read_bytes() for name in names_in(bundle)}
    review = bundle.parent / "my review.md"
    for text in ("first", "second"):
        review.write_text(text)
        assert markertrace("bundle", "add", bundle, review)[0] == 0
    assert markertrace("bundle", "add", bundle, review, "--role", "receipt")[0] == 2
    assert markertrace("bundle", "add", bundle, bundle / "receipts/receipt.json", "--role", "receipt")[0] == 0
    assert [(bundle / "reviews" / name).read_text() for name in ("my-review.md", "my-review.2.md")] == [
        "first",
        "second",
    ]
    assert (bundle / "receipts/receipt.2.json").exists()
    assert (bundle / "SHA256SUMS").read_bytes().startswith(before.pop("SHA256SUMS"))
    assert all((bundle / name).read_bytes() == content for name, content in before.items())
    assert markertrace("bundle", "replay", bundle)[0] == 0 and sha256sum_accepts(bundle)
