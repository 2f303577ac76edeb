import json
import os
import shutil
import subprocess

import pytest

from markertrace.bundles.manifest import names_in, sha256_of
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
