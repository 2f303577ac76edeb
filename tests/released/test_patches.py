"""A release's patch manifests apply, its overlay is recognised, and its image is attested."""

import json
import lzma
import shutil
import subprocess
from pathlib import Path

import pytest

from scripts.wheels import unpacked
from tests.released import images
from tests.released.rig import STORED, differences, markertrace, read_json

IMAGE, OVERLAY = STORED / "image", STORED / "overlay"
OWN_PATCHES = (STORED / "patches/larger-store.json", STORED / "patches/site-name.json")
LEDGER, ACCEPTED = "markertrace-patches.json", "markertrace-accepted.json"


@pytest.fixture(scope="module")
def vllm():
    return unpacked(images.VLLM_VERSION)


@pytest.fixture(scope="module")
def layer():
    return lzma.decompress((IMAGE / "layer.tar.xz").read_bytes())


def install(layer):
    """Puts a layer's files in ./site."""
    for name, content in images.files_in(layer).items():
        path = Path("site", Path(name).relative_to(images.SITE))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.fixture
def overlay(vllm, layer):
    """./site as the release's `patch apply` left it. The files that it added are those of the image's layer."""
    install(images.base_layer(vllm))
    install(layer)
    subprocess.run(["git", "apply", "--unidiff-zero", OVERLAY / "changes.diff"], cwd="site", check=True)
    for name in (LEDGER, ACCEPTED):
        shutil.copyfile(OVERLAY / name, Path("site/vllm", name))


def checked_build():
    return json.loads(markertrace("patch", "check", "site", "--json"))["build"]


def applied(*patches):
    result = json.loads(markertrace("patch", "apply", *patches, "--site-packages", "site", "--json"))
    return {patch["name"]: patch["status"] for patch in result["patches"]}


def test_own_patches_apply_and_are_recorded_as_they_were(vllm):
    install(images.base_layer(vllm))
    assert applied(*OWN_PATCHES) == {"larger-store": "applied", "site-name": "applied"}
    assert Path("site/vllm/site_name.py").read_text() == "SITE_NAME = 'example'\n"
    assert "2.0e9" in Path("site/vllm/v1/worker/gpu/sample/thinking_budget.py").read_text()
    own_entries = read_json(OVERLAY / LEDGER)["patches"][2:]
    assert differences(own_entries, read_json(Path("site/vllm", LEDGER))["patches"]) == []


def test_an_overlay_and_its_accepted_functions_are_recognised(overlay):
    build = checked_build()
    assert build["patches"] == ["marker-trace", "eos-override", "larger-store", "site-name"]
    assert (build["overlay"], build["unlisted"]) == (True, True)


def test_an_overlays_patches_are_not_applied_twice(overlay):
    assert set(applied("eos-override", *OWN_PATCHES).values()) == {"already applied"}
    assert Path("site/vllm", LEDGER).read_bytes() == (OVERLAY / LEDGER).read_bytes()


def test_an_overlays_ledger_still_shows_a_changed_file(overlay):
    Path("site/vllm/site_name.py").write_text("SITE_NAME = 'another'\n")
    result = json.loads(markertrace("patch", "check", "site", "--json", exit_code=1))
    assert result["status"] == "refused"
    assert "vllm/site_name.py" in result["reason"]


def test_an_overlay_is_undone_by_reinstalling_vllm_and_deleting_the_ledger(overlay, vllm):
    install(images.base_layer(vllm))
    Path("site/vllm", LEDGER).unlink()
    build = checked_build()
    assert (build["patches"], build["overlay"], build["unlisted"]) == ([], False, False)


def test_a_layers_ledger_is_recognised(vllm, layer):
    install(images.base_layer(vllm))
    install(layer)
    build = checked_build()
    assert (build["patches"], build["overlay"]) == (["marker-trace", "site-name"], False)
    assert build["base"] == read_json(IMAGE / "build.json")["base"]["digest"]


def test_an_image_is_attested_against_its_receipt(vllm, layer):
    config = (IMAGE / "config.json").read_bytes()
    Path("image.tar").write_bytes(images.image_archive(config, [images.base_layer(vllm), layer]))
    printed = markertrace("image", "attest", "image.tar", "--receipt", IMAGE / "build.json", "--json")
    assert differences(read_json(IMAGE / "attestation.json"), json.loads(printed)) == []
