"""Archives, contexts and local ids. No engine runs in CI, so crane reads the archives and a script plays docker."""

import gzip
import itertools
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import msgspec
import pytest

from markertrace.plans.recording.events import CandidateFacts
from markertrace.plans.servers.requirements import _check_attestation
from markertrace.runtime_patches.image import progress
from markertrace.runtime_patches.image.archives import open_archive
from markertrace.runtime_patches.image.build_record import Attestation
from markertrace.runtime_patches.image.images import layer_members, verify
from markertrace.runtime_patches.image.recipe import source_revision
from markertrace.runtime_patches.patches.identify import identify
from tests.image.rig import ALL, SITE, codes, digest, require

DOCKER = """\
import json, os, pathlib, shutil, sys, tarfile, hashlib
store = pathlib.Path(sys.argv[0]).parent
images = {}
for path in store.glob("*.tar"):
    with tarfile.open(path) as tar:
        [saved] = json.load(tar.extractfile("manifest.json"))
        raw = tar.extractfile(saved["Config"]).read()
    # The containerd store's id is that of a manifest.
    image_id = "sha256:" + hashlib.sha256(raw if os.environ["STORE"] == "legacy" else b"manifest" + raw).hexdigest()
    config = json.loads(raw)
    facts = {"Id": image_id, "RootFS": {"Layers": config["rootfs"]["diff_ids"]}, "Config": config["config"]}
    images |= dict.fromkeys([image_id, image_id[7:19], path.stem, *(saved["RepoTags"] or ())], (facts, path))
match sys.argv[1:]:
    case ["load", option]:
        shutil.copy(option.removeprefix("--input="), store / "loaded.tar")
    case ["image", "inspect", "--format={{json .}}", name] if name in images:
        print(json.dumps(images[name][0]))
    case ["save", option, name]:
        shutil.copy(images[name][1], option.removeprefix("--output="))
    case _:
        sys.exit("Error: No such image")
"""


@pytest.fixture(scope="module")
def archive(rig, small_base):
    return rig.save(small_base)


def test_an_archive_becomes_an_archive_with_no_tool_at_all(rig, archive, small_base):
    first, second = rig.fresh(".tar"), rig.fresh(".tar")
    receipt, path = rig.build(archive, to=first, env={"PATH": ""})
    rig.build(archive, to=second)
    assert first.read_bytes() == second.read_bytes()
    assert receipt["base"]["digest"] == rig.manifest(small_base)["config"]["digest"]
    assert rig.attest(first, path, env={"PATH": ""})["image"] == receipt["image"]
    pushed = rig.crane("push", first, rig.tag())
    assert rig.crane("validate", "--remote", pushed).startswith("PASS")
    assert rig.attest(pushed, path)["status"] == "passed"
    assert "already exists" in rig.markertrace(
        "image", "build", "--base", archive, "--patch", *ALL, "--to", first, exit=2
    )


def test_archives_and_registries_mix(rig, archive, small_base):
    receipt, path = rig.build(archive)
    assert rig.attest(receipt["image"]["name"], path)["image"] == receipt["image"]
    pulled = rig.fresh(".tar")
    assert rig.attest(pulled, rig.build(small_base, to=pulled)[1])["status"] == "passed"


@pytest.mark.parametrize("store", ["legacy", "containerd"])
def test_a_local_id_is_built_into_the_same_engine(rig, archive, small_base, tmp_path, store):
    (tmp_path / "docker").write_text(f"#!{sys.executable}\n{DOCKER}")
    (tmp_path / "docker").chmod(0o755)
    os.link(archive, tmp_path / "base.tar")
    engine, tag = {"PATH": str(tmp_path), "STORE": store}, "localhost/vllm:traced"
    inspected = subprocess.check_output(["docker", "image", "inspect", "--format={{json .}}", "base"], env=engine)
    base_id = json.loads(inspected)["Id"]
    receipt, path = rig.build(base_id[7:19], to=tag, env=engine)
    assert receipt["base"] == {"name": base_id, "digest": rig.manifest(small_base)["config"]["digest"]}
    assert rig.build(base_id, to=tag, env=engine)[0] == receipt
    other = ["image", "build", "--base", base_id, "--patch", "marker-trace", "--to", tag]
    assert "a tag is never moved" in rig.markertrace(*other, env=engine, exit=2)

    engine_id = receipt["image"]["name"]
    attestation = msgspec.convert(rig.attest(engine_id, path, env=engine), Attestation)
    assert attestation.status == "passed" and engine_id in attestation.digests
    assert _check_attestation(attestation, CandidateFacts(images=[engine_id])).status == "passed"
    assert _check_attestation(attestation, CandidateFacts(images=[base_id])).status == "failed"


def test_an_archive_with_an_oci_index_has_its_manifests_id_too(rig, small_built, tmp_path):
    receipt, path = small_built
    rig.crane("pull", "--format=oci", receipt["image"]["name"], tmp_path / "oci")
    manifest = rig.manifest(receipt["image"]["name"])
    config, *layers = (f"blobs/sha256/{each['digest'][7:]}" for each in (manifest["config"], *manifest["layers"]))
    (tmp_path / "oci/manifest.json").write_text(json.dumps([{"Config": config, "Layers": layers}]))
    index = json.loads((tmp_path / "oci/index.json").read_text())
    index["manifests"].append({"digest": digest(b"another image")})
    (tmp_path / "oci/index.json").write_text(json.dumps(index))
    assert rig.attest(rig.layer({".": tmp_path / "oci"}), path)["other_ids"] == [receipt["image"]["digest"]]


def repacked(rig, archive, compressions):
    """The archive with its layers stored in these ways, in turn."""
    with tarfile.open(archive) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    [saved] = json.loads(files["manifest.json"])
    for name, compression in zip(saved["Layers"], itertools.cycle(compressions)):
        plain = gzip.decompress(files[name])
        files[name] = plain if compression == "plain" else subprocess.check_output([compression, "-1c"], input=plain)
    return rig.layer(files)


@pytest.fixture(scope="module")
def layered(rig, small_base):
    return rig.save(rig.append(small_base, rig.layer({"one": b"1"}), rig.layer({"two": b"2"})))


@pytest.mark.parametrize("compressions", ["zstd", "gzip zstd", "gzip plain", "plain zstd gzip", "zstd plain"])
def test_a_base_in_zstd_or_mixed_layers_gives_a_valid_image(rig, layered, compressions):
    require("zstd")
    receipt, path = rig.build(repacked(rig, layered, compressions.split()), patches=["marker-trace"])
    assert rig.crane("validate", "--remote", receipt["image"]["name"]).startswith("PASS")
    assert rig.attest(receipt["image"]["name"], path)["status"] == "passed"


def test_a_layer_that_is_not_stored_as_its_label_says_fails_the_attestation(rig, layered):
    built = rig.fresh(".tar")
    _, path = rig.build(layered, to=built, patches=["marker-trace"])
    pushed = rig.crane("push", repacked(rig, built, ["gzip", "plain"]), rig.tag())
    [reason] = rig.attest(pushed, path, exit=1)["reasons"]
    assert reason["code"] == "layer_damaged" and "labelled gzip and is plain tar" in reason["message"]


def test_a_compressed_archive_is_unpacked_once(rig, layered, tmp_path, monkeypatch):
    (tmp_path / "base.tar.gz").write_bytes(gzip.compress(layered.read_bytes(), 1))
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda _: pytest.fail("it began again"))
    with open_archive(tmp_path / "base.tar.gz") as source:
        for layer in reversed(source.images[0].layers):
            verify(layer)
        assert len(source.images[0].layers) > 2


def test_a_long_scan_shows_progress(layered, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE_S", 0)
    with open_archive(layered) as source:
        members, said = layer_members(source.images[0].layers[0]), ""
        next(members)
        for _ in range(500):
            if said := capsys.readouterr().err:
                break
            time.sleep(0.01)
        members.close()
    assert said.startswith("Reading the layer sha256:")


@pytest.mark.parametrize("size", [0, 700, -3000])
def test_a_cut_archive_is_refused(rig, archive, tmp_path, size):
    (tmp_path / "cut.tar").write_bytes(archive.read_bytes()[:size])
    assert "docker save" in rig.refused(tmp_path / "cut.tar", exit=2)


def test_a_context_builds_an_image_that_is_attested(rig, small_base, small_built, tmp_path):
    context = tmp_path / "context"
    receipt, path = rig.build(small_base, "--context", context)
    assert receipt["platforms"] == small_built[0]["platforms"]
    start, add, *labels = (context / "Containerfile").read_text().splitlines()
    assert (start, add) == (f"FROM {small_base}", "ADD layer.tar /")
    # What an engine does with ADD: it unpacks the files, and packs them again in its own way.
    with tarfile.open(context / "layer.tar") as layer:
        layer.extractall(tmp_path / "root", filter="tar")
    flags = ["--label=" + line.removeprefix("LABEL ").replace('"', "") for line in labels]
    image = rig.crane("mutate", small_base, "--append", rig.layer({".": tmp_path / "root"}), *flags, "-t", rig.tag())
    assert identify(rig.unpack(image) / SITE).patches == ALL
    assert rig.attest(image, path)["status"] == "passed"
    assert codes(rig.attest(image, small_built[1], exit=1)) == ["layer_changed"]


def test_a_context_on_an_archive_says_how_to_name_its_base(rig, archive, tmp_path):
    receipt, _ = rig.build(archive, "--context", tmp_path / "context")
    hint, start, *_ = (tmp_path / "context/Containerfile").read_text().splitlines()
    assert hint.endswith(f"docker tag {receipt['base']['digest']} {start.removeprefix('FROM ')}")


def test_the_revision_is_the_checkout_s_commit(small_built):
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        pytest.skip("not a git checkout")
    assert source_revision()[:40] == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)[:40]
    assert "+" in json.loads(small_built[1].read_text())["revision"]
