import importlib.machinery
import json
import os
import py_compile
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.builds.ledger import LEDGER
from markertrace.runtime_patches.builds.releases import MODEL_CONFIG, TOP_P
from markertrace.runtime_patches.patches import overlay
from markertrace.runtime_patches.patches.catalog import catalog, select
from markertrace.runtime_patches.patches.identify import identify
from markertrace.runtime_patches.patches.payload import DIST_INFO
from scripts.wheels import unpacked
from tests.patches.trees import EVERY_RELEASE, change_the_kernel, edit, markertrace, small_copy, snapshot

ALL = ("marker-trace", "split-top-p", "eos-override")


@pytest.fixture
def site(tmp_path):
    return small_copy("0.32.0", tmp_path / "site")


def apply(site, *names):
    return {outcome.name: outcome.status for outcome in overlay.apply(site, select(names))}


def test_the_list_gives_the_order_and_the_digests():
    listed = json.loads(markertrace("patch", "list", "--json"))["patches"]
    shipped = (*ALL, "budget-row")
    assert [(row["name"], row["digest"]) for row in listed] == [(name, catalog()[name].digest) for name in shipped]
    assert tuple(listed[1]["diff"]) == catalog()["split-top-p"].diff
    assert listed[1]["pins"][0]["files"][TOP_P]["before"] == sha256((unpacked("0.30.0") / TOP_P).read_bytes())


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_every_patch_fits_every_release_or_is_not_needed(version, tmp_path):
    site = small_copy(version, tmp_path)
    top_p = "applied" if "0.30" <= version < "0.33" else "not needed"
    assert apply(site, *ALL) == {"marker-trace": "applied", "split-top-p": top_p, "eos-override": "applied"}
    build = identify(site)
    assert build.patches == tuple(name for name in ALL if name != "split-top-p" or top_p == "applied")
    assert build.overlay


def test_a_patch_that_is_not_needed_leaves_no_trace(tmp_path):
    site = small_copy("0.35.0", tmp_path)
    before = snapshot(site)
    assert markertrace("patch", "apply", "split-top-p", "--site-packages", site) == "split-top-p: not needed\n"
    assert snapshot(site) == before
    assert not identify(site).overlay


def test_applying_again_changes_nothing(site):
    apply(site, *ALL)
    once = snapshot(site)
    assert set(apply(site, *ALL).values()) == {"already applied"}
    assert snapshot(site) == once


def test_the_order_of_the_names_does_not_matter(site, tmp_path):
    other = small_copy("0.32.0", tmp_path / "other")
    apply(site, *ALL)
    apply(other, *reversed(ALL), "split-top-p")
    assert snapshot(site) == snapshot(other)


def test_a_hash_that_differs_is_refused_and_nothing_is_applied(site):
    stock = sha256((site / MODEL_CONFIG).read_bytes())
    edit(site / MODEL_CONFIG, "import", "import ")
    before = snapshot(site)
    said = markertrace("patch", "apply", *ALL, "--site-packages", site, exit=1)
    assert f"eos-override does not fit {MODEL_CONFIG}" in said
    assert sha256(before[MODEL_CONFIG]) in said
    assert f"{stock}  (0.32.0)" in said
    assert snapshot(site) == before


@pytest.mark.parametrize("failing", [MODEL_CONFIG, LEDGER])
def test_a_failed_rename_puts_everything_back(site, monkeypatch, failing):
    before, replace = snapshot(site), os.replace

    def full_disk(source, target):
        if target == site / failing:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(MarkertraceError, match=r"No space left on device\. Nothing was changed"):
        apply(site, *ALL)
    assert snapshot(site) == before


def test_a_run_that_was_killed_shows_as_an_overlay_and_is_completed(site):
    apply(site, *ALL)
    whole = snapshot(site)
    (site / LEDGER).unlink()
    assert (identify(site).patches, identify(site).overlay) == (("split-top-p", "eos-override"), True)
    apply(site, *ALL)
    assert snapshot(site) == whole


def test_two_runs_at_once_are_both_recorded(site):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: apply(site, name), ALL))
    assert {entry["name"] for entry in json.loads((site / LEDGER).read_text())["patches"]} == set(ALL)


def test_an_unchecked_pyc_cannot_keep_the_stock_code(site):
    source = str(site / TOP_P)
    py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    apply(site, "split-top-p")
    loaded = importlib.machinery.SourceFileLoader("patched", source).get_code("patched")
    assert loaded == compile((site / TOP_P).read_bytes(), source, "exec")


def test_a_package_cache_behind_hard_links_is_left_alone(site, tmp_path):
    os.link(site / TOP_P, tmp_path / "cached")
    stock = (site / TOP_P).read_bytes()
    apply(site, "split-top-p")
    assert (tmp_path / "cached").read_bytes() == stock != (site / TOP_P).read_bytes()


def test_a_strict_umask_does_not_hide_files_from_the_server(site):
    previous = os.umask(0o077)
    try:
        apply(site, *ALL)
    finally:
        os.umask(previous)
    assert all(path.stat().st_mode & 0o004 for path in [site / TOP_P, *(site / "markertrace").rglob("*")])


@pytest.mark.parametrize("path", [TOP_P, "markertrace/format/records.py"])
def test_a_file_that_changes_after_patching_is_refused(site, path):
    apply(site, *ALL)
    edit(site / path, "import", "import ")
    with pytest.raises(Refused, match=f"{path} has changed since"):
        identify(site)


@pytest.mark.parametrize("text", ["", "[]", "{", '{"schema": "markertrace-ledger/1", "patches": [1]}'])
def test_a_damaged_ledger_is_refused(site, text):
    (site / LEDGER).write_text(text)
    with pytest.raises(Refused, match="is not a markertrace-ledger/1 document"):
        identify(site)


def test_the_tracer_is_not_added_to_a_build_that_it_cannot_trace(site):
    change_the_kernel(site)
    before = snapshot(site)
    assert "_thinking_budget_kernel" in markertrace("patch", "apply", *ALL, "--site-packages", site, exit=1)
    assert snapshot(site) == before
    markertrace("patch", "apply", *ALL, "--site-packages", site, "--accept")
    assert identify(site).unlisted


def test_an_installed_markertrace_is_never_overwritten(site):
    (site / "markertrace").mkdir()
    (site / "markertrace/__init__.py").write_text("__version__ = '0.0.1'\n")
    with pytest.raises(Refused, match="Another markertrace is installed"):
        apply(site, "marker-trace")
    (site / DIST_INFO).mkdir()
    (site / DIST_INFO / "INSTALLER").write_text("pip\n")
    assert apply(site, "marker-trace") == {"marker-trace": "not needed"}


def test_the_payload_is_one_plugin_that_imports_with_the_standard_library_alone(site):
    apply(site, "marker-trace")
    script = (
        "import importlib.metadata as m, sys; sys.path.insert(0, sys.argv[1]);"
        "[point] = m.distribution('markertrace').entry_points; point.load()(); print(point.group, point.name)"
    )
    said = subprocess.check_output([sys.executable, "-ISB", "-c", script, site], text=True, env={})
    assert said == "vllm.general_plugins markertrace\n"
    packages = {path.name for path in (site / "markertrace").iterdir() if path.is_dir()}
    assert packages == {"analyzers", "format", "runtime_patches", "selftests"}


def test_mistakes_in_the_call_name_the_way_out(site, tmp_path):
    assert "Choose from marker-trace" in markertrace("patch", "apply", "top-p", "--site-packages", site, exit=2)
    assert "has no vllm/__init__.py" in markertrace("patch", "apply", *ALL, "--site-packages", tmp_path, exit=2)


def test_the_payload_imports_no_part_of_markertrace_that_it_leaves_out():
    files = catalog()["marker-trace"].files
    for path, content in files.items():
        for module in re.findall(rb"^\s*(?:from|import) (markertrace[\w.]*)", content, re.MULTILINE):
            stem = module.decode().replace(".", "/")
            assert {f"{stem}.py", f"{stem}/__init__.py"} & set(files), f"{path} imports {module}"


def test_the_payload_s_analyzer_is_the_checkout_s(site, tmp_path):
    apply(site, "marker-trace")
    (tmp_path / "empty").touch()
    flags = ["--logs", tmp_path / "empty", "--response", tmp_path / "empty", "--json"]
    command = [sys.executable, "-SB", "-m", "markertrace.analyzers.analyze", *flags]
    inside = json.loads(subprocess.run(command, cwd=site, capture_output=True).stdout)
    assert inside["analyzer_sha256"] == json.loads(markertrace("analyze", *flags, exit=1))["analyzer_sha256"]
