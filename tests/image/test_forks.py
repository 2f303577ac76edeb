"""Bases laid out as forks lay them out."""

import json
import tarfile

import pytest

from markertrace.runtime_patches.builds.releases import MODEL_CONFIG, SAMPLING_PARAMS, TOP_P
from markertrace.runtime_patches.patches.identify import identify
from scripts.wheels import unpacked
from tests.image.rig import ALL, SITE, digest
from tests.patches.trees import diff_of, small_copy

TMP = {"tmp": {"type": tarfile.DIRTYPE, "mode": 0o1777}}


def with_env(rig, image, variable):
    return rig.crane("mutate", image, f"--env={variable}", "-t", rig.tag())


@pytest.mark.parametrize("order", [1, -1])
def test_the_vllm_on_pythonpath_is_the_one_that_is_patched(rig, tmp_path, order):
    fork = rig.layer({"opt/fork": small_copy("0.30.0", tmp_path / "fork")})
    installed = rig.layer({SITE: small_copy("0.35.0", tmp_path / "installed")})
    base = with_env(rig, rig.image(*[installed, fork][::order]), "PYTHONPATH=/opt/tools:/opt/fork/")
    root = rig.unpack(rig.build(base)[0]["image"]["name"])
    assert (identify(root / "opt/fork").patches, identify(root / SITE).patches) == (ALL, ())
    assert "vLLM 0.30.0" in rig.markertrace("patch", "check", base)
    assert "vLLM 0.35.0" in rig.markertrace("patch", "check", base, "--vllm-root", f"/{SITE}", "--insecure")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bytecode_prefix_under_tmp_leaves_tmp_writable(rig, tmp_path, compiled):
    pyc = f"tmp/pyc/{SITE}/{TOP_P.removesuffix('.py')}.cpython-3{SITE.split('.')[1].split('/')[0]}.pyc"
    vllm = {SITE: small_copy("0.32.0", tmp_path)} | (TMP | {pyc: b"stale"} if compiled else {})
    base = with_env(rig, rig.image(rig.layer(TMP), rig.layer(vllm)), "PYTHONPYCACHEPREFIX=/tmp/pyc")
    root = rig.unpack(rig.build(base)[0]["image"]["name"])
    assert (root / "tmp").stat().st_mode & 0o7777 == 0o1777
    assert not compiled or (root / pyc).read_bytes() == b""


def test_the_receipt_gives_each_changed_file_before_and_after(rig, small_built):
    [platform] = small_built[0]["platforms"]
    assert platform["changes"] == {
        name: {
            "before": digest((unpacked("0.32.0") / name).read_bytes()).removeprefix("sha256:"),
            "after": platform["files"][f"{SITE}/{name}"],
        }
        for name in (MODEL_CONFIG, SAMPLING_PARAMS, TOP_P)
    }


def test_a_diff_is_pinned_to_every_platform_of_an_index(rig, small_base, tmp_path):
    arm = rig.image(rig.layer({SITE: small_copy("0.35.0", tmp_path)}), platform="linux/arm64")
    index = rig.crane("index", "append", "-m", small_base, "-m", arm, "-t", rig.tag())
    diff, manifest = tmp_path / "own.diff", tmp_path / "own.json"
    diff.write_text(diff_of(tmp_path, MODEL_CONFIG, "# SPDX", "# Mine.\n# SPDX"))
    rig.markertrace("patch", "pin", diff, "--against", index, "--output", manifest)
    assert [pin["releases"] for pin in json.loads(manifest.read_text())["pins"]] == [["0.32.0"], ["0.35.0"]]


def test_checking_a_tag_says_how_to_pin_it(rig):
    tag = rig.tag()
    assert f"crane digest {tag}" in rig.markertrace("patch", "check", tag, exit=1)
