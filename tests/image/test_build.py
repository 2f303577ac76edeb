import importlib.machinery
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.releases import BUDGET, SAMPLER, TOP_P, V2_FILES
from markertrace.runtime_patches.patches import overlay
from markertrace.runtime_patches.patches.catalog import select
from markertrace.runtime_patches.patches.identify import identify
from scripts.wheels import unpacked
from tests.image.rig import ALL, SITE, digest, require, serve_registry
from tests.patches.trees import change_the_kernel, diff_of, edit, markertrace, small_copy


@pytest.fixture(scope="module")
def site(rig, built):
    return rig.unpack(built[0]["image"]["name"]) / SITE


def stock(name):
    return (unpacked("0.32.0") / name).read_bytes()


def test_two_builds_give_one_digest_and_neither_pulls_the_base(rig, base, built, tmp_path):
    system, wheel, _ = (layer["digest"] for layer in rig.manifest(base)["layers"])
    shutil.copytree(rig.folder / "code", tmp_path / "code", copy_function=shutil.copyfile)
    elsewhere = {"PYTHONPATH": str(tmp_path / "code"), "XDG_CACHE_HOME": str(tmp_path), "TZ": "Asia/Tokyo"}
    with rig.blobs_fetched() as first:
        again, _ = rig.build(base, patches=ALL[::-1], env=elsewhere)
    with rig.blobs_fetched() as second:
        copy, _ = rig.build(base, to=f"{rig.host}/other/repository:traced")
    assert again == built[0]
    assert copy["image"]["digest"] == built[0]["image"]["digest"]
    assert wheel in first
    assert system not in first
    assert not {system, wheel} & second


def test_the_result_is_the_base_with_one_more_layer_and_labels(rig, base, built):
    receipt, image = built[0], built[0]["image"]["name"]
    assert rig.manifest(image)["layers"][:-1] == rig.manifest(base)["layers"]
    before, after = rig.config(base)["config"], rig.config(image)["config"]
    assert after.pop("Labels") == before.pop("Labels") | {
        "markertrace.base.name": base,
        "markertrace.base.digest": base.partition("@")[2],
        "markertrace.patches": " ".join(f"{patch['name']}@{patch['digest']}" for patch in receipt["patches"]),
        "markertrace.revision": receipt["revision"],
    }
    assert after == before == {"Entrypoint": ["vllm", "serve"], "Env": ["PATH=/usr/bin"]}


def test_python_loads_the_patched_code_over_an_unchecked_pyc(rig, base, site):
    def loads_the_fix(folder):
        code = importlib.machinery.SourceFileLoader("top_p", str(folder / TOP_P)).get_code("top_p")
        return any("under_max" in getattr(constant, "co_varnames", ()) for constant in code.co_consts)

    naive = rig.unpack(rig.append(base, rig.layer({f"{SITE}/{TOP_P}": (site / TOP_P).read_bytes()}))) / SITE
    assert not loads_the_fix(naive)
    assert loads_the_fix(site)


def test_the_selftests_pass_in_the_result_without_the_command_line_s_libraries(site, tmp_path):
    for library in ("typer", "click", "rich", "msgspec", "httpx", "jinja2", "orjson"):
        (tmp_path / f"{library}.py").write_text(f"raise ModuleNotFoundError('{library}', name='{library}')")
    bare = subprocess.check_output([sys.executable, "-S", "-m", "markertrace.selftests", "--help"], cwd=site)
    assert b"--device" in bare
    command = [sys.executable, "-m", "markertrace.selftests", "--device", "cpu", "--vllm-source", site]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=site, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_workers_can_tell_a_layer_from_an_overlay_and_from_a_changed_base(rig, small_base, small_built, tmp_path):
    site = rig.unpack(small_built[0]["image"]["name"]) / SITE
    build = identify(site)
    assert (build.patches, build.overlay, build.base) == (ALL, False, small_base.partition("@")[2])
    shutil.copytree(site, tmp_path / "site")
    edit(site / SAMPLER, "import", "import ")
    with pytest.raises(Refused, match=f"{SAMPLER} has changed"):
        identify(site)
    (tmp_path / "a.diff").write_text(diff_of(tmp_path / "site", "vllm/__init__.py", "import", "import "))
    markertrace("patch", "pin", tmp_path / "a.diff", "--against", tmp_path / "site", "--output", tmp_path / "a.json")
    overlay.apply(tmp_path / "site", select([str(tmp_path / "a.json")]))
    assert identify(tmp_path / "site").overlay


def test_a_tag_is_refused_before_any_other_flag(rig):
    tag = f"{rig.host}/team/vllm:latest"
    said = rig.markertrace("image", "build", "--patch", "unknown", "--output", "/", "--base", tag, exit=1)
    assert f"crane digest {tag}" in said


@pytest.mark.parametrize("base", ["", "-x", "127.0.0.1:1/vllm@sha256:abc", "127.0.0.1:1/a b", "missing.tar"])
def test_what_is_not_an_image_is_refused(rig, base):
    assert "docker save" in rig.markertrace("image", "build", f"--base={base}", exit=2)


def test_a_changed_base_file_is_refused_and_the_receipt_says_why(rig, small_base):
    changed = stock(TOP_P) + b"\n"
    receipt = rig.fresh(".json")
    said = rig.refused(rig.append(small_base, rig.layer({f"{SITE}/{TOP_P}": changed})), "--output", receipt)
    assert all(digest(content).removeprefix("sha256:") in said for content in (changed, stock(TOP_P)))
    assert json.loads(receipt.read_text())["status"] == "refused"


def test_a_patched_image_is_never_a_base(rig, small_base, small_built, tmp_path):
    assert f"--base {small_base}" in rig.refused(small_built[0]["image"]["name"])
    overlay.apply(small_copy("0.32.0", tmp_path), select(["split-top-p"]))
    assert "never stack" in rig.refused(rig.image(rig.layer({SITE: tmp_path})))


def test_a_tag_is_never_moved(rig, small_base):
    tag = rig.tag()
    first, _ = rig.build(small_base, to=tag)
    assert rig.build(small_base, to=tag)[0] == first
    said = rig.markertrace("image", "build", "--base", small_base, "--patch", "eos-override", "--to", tag, exit=2)
    assert "a tag is never moved" in said
    assert rig.crane("digest", tag) == first["image"]["digest"]


def test_a_receipt_is_written_without_being_asked_for(rig, small_base):
    for _ in range(2):
        said = rig.markertrace("image", "build", "--base", small_base, "--patch", "eos-override", "--to", rig.tag())
    assert json.loads((rig.folder / said.split()[-1]).read_text())["schema"] == "markertrace-build/1"


@pytest.mark.parametrize("whiteout", [".wh.vllm", "vllm/.wh..wh..opq"])
def test_a_vllm_that_a_later_layer_removed_is_not_found(rig, small_base, whiteout):
    assert "holds no vLLM" in rig.refused(rig.append(small_base, rig.layer({f"{SITE}/{whiteout}": b""})))


def test_hard_links_are_followed_and_folders_keep_their_owner(rig):
    site = "home/app/.local/lib/python3.12/site-packages"
    files = {"./home/app": {"type": tarfile.DIRTYPE, "mode": 0o750, "uid": 1000}}
    files |= {f"./cache/{name}": stock(name) for name in V2_FILES}
    files |= {f"./{site}/{name}": {"type": tarfile.LNKTYPE, "linkname": f"./cache/{name}"} for name in V2_FILES}
    context = rig.fresh()
    rig.build(rig.image(rig.layer(files)), "--context", context)
    with tarfile.open(context / "layer.tar") as layer:
        assert (layer.getmember("home/app").mode, layer.getmember("home/app").uid) == (0o750, 1000)
        assert f"{site}/vllm/config/__pycache__/model.cpython-312.opt-2.pyc" in layer.getnames()


def test_an_editable_install_gets_the_tracer_on_its_path(rig, tmp_path):
    tree = small_copy("0.32.0", tmp_path)
    base = rig.image(rig.layer({f"{SITE}/vllm-0.32.0.dist-info/METADATA": b"", "opt/a": tree, "opt/b": tree}))
    assert "/opt/a, /opt/b" in rig.refused(base, exit=2)
    root = rig.unpack(rig.build(base, "--vllm-root", "/opt/b")[0]["image"]["name"])
    assert (root / SITE / "markertrace.pth").read_text() == "/opt/b\n"
    assert identify(root / "opt/b").patches == ALL


def test_a_fork_s_image_is_checked_accepted_and_given_its_own_patch(rig, small_base, tmp_path):
    change_the_kernel(small_copy("0.32.0", tmp_path))
    fork = rig.append(small_base, rig.layer({f"{SITE}/{BUDGET}": tmp_path / BUDGET}))
    assert "_thinking_budget_kernel" in rig.markertrace("patch", "check", fork, exit=1)
    assert "--accept" in rig.refused(fork)
    (tmp_path / "own.diff").write_text(diff_of(tmp_path, "vllm/__init__.py", "import", "import "))
    rig.markertrace("patch", "pin", tmp_path / "own.diff", "--against", fork, "--output", tmp_path / "own.json")
    receipt, _ = rig.build(fork, "--accept", patches=("marker-trace", tmp_path / "own.json"))
    assert receipt["platforms"][0]["unlisted"]
    build = json.loads(rig.markertrace("patch", "check", receipt["image"]["name"], "--json"))["build"]
    assert (build["unlisted"], build["patches"], build["overlay"]) == (True, ["marker-trace", "own"], False)


def test_each_platform_of_an_index_gets_the_layer_that_fits_it(rig, small_base, tmp_path):
    arm = rig.image(rig.layer({SITE: small_copy("0.35.0", tmp_path)}), platform="linux/arm64")
    provenance = rig.image(rig.layer({"provenance": b"{}"}), platform="unknown/unknown")
    index = rig.crane("index", "append", "-m", small_base, "-m", arm, "-m", provenance, "-t", rig.tag())
    receipt, path = rig.build(index)
    assert rig.build(index)[0] == receipt
    assert [entry["platform"]["architecture"] for entry in rig.manifest(receipt["image"]["name"])["manifests"]] == [
        "amd64",
        "arm64",
    ]
    assert [platform["patches"][1]["status"] for platform in receipt["platforms"]] == ["applied", "not needed"]
    assert rig.attest(receipt["image"]["name"], path)["platforms"] == ["linux/amd64", "linux/arm64"]
    single, _ = rig.build(index, "--platform", "linux/arm64")
    assert rig.config(single["image"]["name"])["architecture"] == "arm64"
    assert "linux/amd64, linux/arm64" in rig.refused(index, "--platform", "linux/s390x", exit=2)
    said = rig.markertrace("image", "build", "--base", index, "--patch", *ALL, "--context", rig.fresh(), exit=2)
    assert "need different layers" in said
    rig.build(index, "--platform", "linux/arm64", "--context", tmp_path / "context")
    assert (tmp_path / "context/Containerfile").read_text().startswith(f"FROM --platform=linux/arm64 {index}\n")


def test_a_registry_that_needs_a_login(rig, small_base, tmp_path):
    subprocess.run(["htpasswd", "-Bbc", tmp_path / "users", "tester", "test-only"], check=True, capture_output=True)
    login = {"DOCKER_CONFIG": str(tmp_path / "logins")}
    with serve_registry(tmp_path, auth={"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}}) as host:
        rig.crane("auth", "login", host, "--username=tester", "--password=test-only", env=login)
        rig.crane("copy", small_base, f"{host}/private:base", env=login)
        base = f"{host}/private@{small_base.partition('@')[2]}"
        assert "crane auth login" in rig.refused(base, exit=2)
        receipt, path = rig.build(base, to=f"{host}/private:traced", env=login | {"XDG_CACHE_HOME": str(tmp_path)})
        assert rig.attest(f"{host}/private:traced", path, env=login)["image"] == receipt["image"]


def test_a_missing_crane_is_named(rig, small_base):
    said = rig.markertrace("patch", "check", small_base, env={"PATH": ""}, exit=2)
    assert "crane is not on PATH" in said


def test_a_layer_in_zstd_is_read(rig, small_base, tmp_path):
    require("zstd")
    layer = rig.layer({SITE: small_copy("0.35.0", tmp_path)})
    subprocess.run(["zstd", "--quiet", layer], check=True)
    base = rig.append(small_base, f"{layer}.zst")
    assert "vLLM 0.35.0" in rig.markertrace("patch", "check", base)
    receipt, path = rig.build(base)
    result = receipt["image"]["name"]
    assert rig.manifest(result)["layers"][:-1] == rig.manifest(base)["layers"]
    assert rig.attest(result, path)["status"] == "passed"
    # A full `crane validate` takes every layer for gzip, so it fails on this base as well.
    assert rig.crane("validate", "--fast", "--remote", result).startswith("PASS")
    with pytest.raises(AssertionError, match="gzip: invalid header"):
        rig.crane("validate", "--remote", base)


def test_a_blob_that_rotted_in_the_registry_is_refused(rig, small_base):
    base = rig.append(small_base, rig.layer({"random": os.urandom(1 << 18)}))
    name = rig.manifest(base)["layers"][-1]["digest"].removeprefix("sha256:")
    [blob] = (rig.folder / "storage").glob(f"**/blobs/**/{name}/data")
    blob.write_bytes(blob.read_bytes()[:10] + bytes(blob.stat().st_size - 10))
    assert "copy is damaged" in rig.refused(base)
