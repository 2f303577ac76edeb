"""Archives, contexts and local ids. No engine runs in CI, so crane reads the archives and a script plays docker."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from markertrace.runtime_patches.image.recipe import source_revision
from markertrace.runtime_patches.patches.identify import identify
from tests.image.rig import ALL, SITE, codes

DOCKER = """\
import json, pathlib, shutil, sys, tarfile, hashlib
store = pathlib.Path(sys.argv[0]).parent
images = {}
for path in store.glob("*.tar"):
    with tarfile.open(path) as tar:
        [saved] = json.load(tar.extractfile("manifest.json"))
        image_id = "sha256:" + hashlib.sha256(tar.extractfile(saved["Config"]).read()).hexdigest()
    images |= dict.fromkeys([image_id, image_id[7:19], *(saved["RepoTags"] or ())], (image_id, path))
match sys.argv[1:]:
    case ["load", option]:
        shutil.copy(option.removeprefix("--input="), store / "loaded.tar")
    case ["image", "inspect", "--format={{.Id}}", name] if name in images:
        print(images[name][0])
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


def test_a_local_id_is_built_into_the_same_engine(rig, archive, small_base, tmp_path):
    (tmp_path / "docker").write_text(f"#!{sys.executable}\n{DOCKER}")
    (tmp_path / "docker").chmod(0o755)
    os.link(archive, tmp_path / "base.tar")
    engine, base_id = {"PATH": str(tmp_path)}, rig.manifest(small_base)["config"]["digest"]
    receipt, path = rig.build(base_id[7:19], to="localhost/vllm:traced", env=engine)
    assert receipt["base"] == {"name": base_id, "digest": base_id}
    assert rig.build(base_id, to="localhost/vllm:traced", env=engine)[0] == receipt
    assert rig.attest(receipt["image"]["name"], path, env=engine)["status"] == "passed"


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
