import codecs
import difflib
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.builds.releases import MODEL_CONFIG, TOP_P
from markertrace.runtime_patches.patches import diffs, manifests
from markertrace.runtime_patches.patches.identify import identify
from markertrace.runtime_patches.patches.pinning import read_diff
from tests.patches.trees import diff_of, edit, markertrace, small_copy, snapshot

HEAD = "--- a/vllm/x.py\n+++ b/vllm/x.py\n"
SMALL = HEAD + "@@ -1,3 +1,3 @@\n a\n \n-b\n+c\n"
EPOCH = "1970-01-01 00:00:00.000000000 +0000"
NEW_FILE = "--- /dev/null\n+++ b/vllm/extra/notes.py\n@@ -0,0 +1 @@\n+ANSWER = 42\n"


@pytest.fixture
def site(tmp_path):
    return small_copy("0.32.0", tmp_path / "site")


def pin(site, text, *flags, name="mine", exit=0):
    diff, manifest = site.parent / f"{name}.diff", site.parent / f"{name}.json"
    diff.write_text(text)
    said = markertrace("patch", "pin", diff, "--against", site, "--output", manifest, *flags, exit=exit)
    return said if exit else manifest


def test_a_diff_is_pinned_applied_and_watched(site):
    manifest = pin(site, diff_of(site, "vllm/__init__.py", "import typing", "import typing  # mine") + NEW_FILE)
    assert markertrace("patch", "apply", manifest, "eos-override", "--site-packages", site).splitlines() == [
        "eos-override: applied",
        "mine: applied",
    ]
    assert (site / "vllm/extra/notes.py").read_text() == "ANSWER = 42\n"
    build = identify(site)
    assert build.patches == ("eos-override", "mine")
    assert build.files[-2:] == ("vllm/__init__.py", "vllm/extra/notes.py")


@pytest.mark.parametrize(
    ("command", "added"),
    [
        (["git", "diff", "--no-index", "--no-prefix", "old", "new"], {"__init__.py": "", "notes.py": "X = 1\n"}),
        (["diff", "-ruN", "old", "new"], {"notes.py": "X = 1\n"}),
    ],
)
def test_new_files_arrive_from_real_tools(site, tmp_path, command, added):
    (tmp_path / "old").mkdir()
    (tmp_path / "new/vllm/extra").mkdir(parents=True)
    for name, text in added.items():
        (tmp_path / "new/vllm/extra" / name).write_text(text)
    manifest = pin(site, subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout)
    markertrace("patch", "apply", manifest, "--site-packages", site)
    assert {path.name: path.read_text() for path in (site / "vllm/extra").iterdir()} == added


KILLED = """
import os, sys
from pathlib import Path
from markertrace.runtime_patches.patches import catalog, overlay
replace = os.replace
os.replace = lambda source, target: os._exit(9) if target.suffix == ".json" else replace(source, target)
overlay.apply(Path(sys.argv[1]), catalog.select(sys.argv[2:]))
"""


def test_a_killed_run_of_two_patches_to_one_file_is_completed(site, tmp_path):
    manifest = pin(site, diff_of(site, TOP_P, "_SPLIT_ROUNDS = 5", "_SPLIT_ROUNDS = 6"), "--after", "split-top-p")
    assert subprocess.run([sys.executable, "-c", KILLED, site, manifest, "split-top-p"]).returncode == 9
    assert "_SPLIT_ROUNDS = 6" in (site / TOP_P).read_text()
    for folder in (site, small_copy("0.32.0", tmp_path / "other")):
        markertrace("patch", "apply", manifest, "split-top-p", "--site-packages", folder)
    assert snapshot(site) == snapshot(tmp_path / "other")


def test_a_killed_run_is_not_undone_over_a_newer_install(site):
    assert subprocess.run([sys.executable, "-c", KILLED, site, "split-top-p"]).returncode == 9
    newer = (small_copy("0.35.0", site) / TOP_P).read_bytes()
    assert "not needed" in markertrace("patch", "apply", "split-top-p", "--site-packages", site)
    assert (site / TOP_P).read_bytes() == newer


def test_a_patch_composes_on_top_of_another_in_the_same_file(site):
    manifest = pin(site, diff_of(site, TOP_P, "_SPLIT_ROUNDS = 5", "_SPLIT_ROUNDS = 6"), "--after", "split-top-p")
    assert "mine does not fit" in markertrace("patch", "apply", manifest, "--site-packages", site, exit=1)
    for _ in range(2):
        markertrace("patch", "apply", manifest, "split-top-p", "--site-packages", site)
    assert all(text in (site / TOP_P).read_text() for text in ("_SPLIT_ROUNDS = 6", "under_max"))
    assert identify(site).patches == ("split-top-p", "mine")


def test_one_diff_is_pinned_to_several_releases(site, tmp_path):
    newer = small_copy("0.35.0", tmp_path / "newer")
    manifest = pin(site, diff_of(site, MODEL_CONFIG, "# SPDX", "# Mine.\n# SPDX"), "--against", newer)
    assert manifests.load(manifest).releases == ("0.32.0", "0.35.0")
    assert markertrace("patch", "apply", manifest, "--site-packages", newer) == "mine: applied\n"


def test_a_shipped_fix_is_pinned_to_a_fork(site, tmp_path):
    edit(site / MODEL_CONFIG, "# SPDX", "# A fork.\n# SPDX")
    markertrace("patch", "pin", "eos-override", "--against", site, "--output", tmp_path / "fork-eos.json")
    markertrace("patch", "apply", tmp_path / "fork-eos.json", "--site-packages", site)
    assert "overriding stop_token_ids" in (site / MODEL_CONFIG).read_text()


def test_an_edited_manifest_is_refused(site):
    manifest = pin(site, NEW_FILE)
    manifest.write_text(manifest.read_text().replace("= 42", "= 43"))
    before = snapshot(site)
    assert "The manifest was edited" in markertrace("patch", "apply", manifest, "--site-packages", site, exit=1)
    assert snapshot(site) == before


def test_a_patch_cannot_pass_for_a_shipped_one(site):
    manifest = pin(site, NEW_FILE)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"name": "split-top-p"}))
    assert "name of another patch" in markertrace("patch", "apply", manifest, "--site-packages", site, exit=2)


def test_another_version_of_an_applied_patch_is_refused(site):
    first, second = pin(site, NEW_FILE), pin(site, NEW_FILE.replace("42", "43"), "--name", "mine", name="second")
    markertrace("patch", "apply", first, "--site-packages", site)
    assert "Another version of mine" in markertrace("patch", "apply", second, "--site-packages", site, exit=1)


def test_a_diff_that_breaks_the_python_is_not_pinned(site):
    assert "is not Python" in pin(site, NEW_FILE.replace("= 42", "= ("), exit=1)
    assert "patch pin DIFF" in markertrace("patch", "apply", site.parent / "mine.diff", "--site-packages", site, exit=2)


@pytest.mark.parametrize(
    "content",
    [
        SMALL.encode(),
        SMALL.rstrip().encode(),
        SMALL.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + SMALL.encode(),
        SMALL.replace("\n", "\r\n").encode("utf-16"),
        SMALL.replace("\n \n", "\n\n").encode(),
        SMALL.replace("-1,3 +1,3", "-40,3 +40,3").encode(),
        SMALL.replace("a/", "").replace("b/vllm/x.py", "/srv/new/vllm/x.py\t2026-01-01 10:00:00").encode(),
        SMALL.replace("b/vllm/", "/src/vllm/vllm/").encode(),
        SMALL.replace("x.py\n", f"x.py\t{EPOCH}\n").encode(),
        f"diff --git a/vllm/y b/vllm/y\nold mode 100644\nnew mode 100755\n{SMALL}".encode(),
        f"From 1 Mon\nSubject: [PATCH] x\n\n---\n x.py | 2\n\ndiff --git a b\nindex 1..2\n{SMALL}-- \n2.43\n".encode(),
    ],
)
def test_diffs_are_read_as_tools_and_editors_save_them(content, tmp_path):
    (tmp_path / "x.diff").write_bytes(content)
    [change] = diffs.parse(read_diff(tmp_path / "x.diff"))
    assert (change.path, change.apply(b"a\n\nb\n")) == ("vllm/x.py", b"a\n\nc\n")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "changes no file"),
        (HEAD, "has no hunk"),
        (SMALL + SMALL, "twice"),
        (SMALL.removesuffix("+c\n"), "length is not the one in its header"),
        (SMALL + "+d\n", "length is not the one in its header"),
        (SMALL + "\n@@ -9 +9 @@\n-x\n+y\n", "follows no file or hunk"),
        (SMALL.replace("b/vllm/", "b/vllm/../"), "outside vllm/"),
        (SMALL.replace("b/vllm/", "b/tests/vllm/"), "outside vllm/"),
        (SMALL.replace("x.py", "markertrace-patches.json"), "reserved name"),
        (SMALL.replace("b/vllm/x.py", "/dev/null"), "only change or add"),
        (SMALL + "diff --git a/vllm/y b/vllm/y\nindex 1a..2b 100644\n", "has no hunk for b/vllm/y"),
        ("diff --git a b\nnew file mode 120000\nindex 0..1\n" + NEW_FILE, "only change or add"),
        ("diff --git a b\nindex 1..2 100644\nBinary files a and b differ\n", "only change or add"),
        (f"--- a/vllm/x.py\n+++ b/vllm/x.py\t{EPOCH}\n@@ -1 +0,0 @@\n-a\n", "deletes vllm/x.py"),
        ("".join(f"\x1b[1m{line}\x1b[m\n" for line in SMALL.splitlines()), "--no-color"),
        (SMALL + "diff --git a b\nrename from vllm/y.py\n", "only change or add"),
        (SMALL + "Binary files a/vllm/y.so and b/vllm/y.so differ\n", "only change or add"),
    ],
)
def test_a_diff_that_cannot_be_applied_whole_is_refused(text, problem):
    with pytest.raises(MarkertraceError, match=problem):
        diffs.parse(text)


@pytest.mark.parametrize(("content", "problem"), [(b"a\n\nz\n", "nothing"), (b"z\n" + b"a\n\nb\n" * 2, "2 other")])
def test_a_hunk_is_never_placed_by_guess(content, problem):
    with pytest.raises(Refused, match=f"matches {problem}"):
        diffs.parse(SMALL)[0].apply(content)


def test_a_last_line_without_a_newline_is_kept_so():
    [change] = diffs.parse(HEAD + "@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+b\n\\ No newline at end of file\n")
    assert change.apply(b"a") == b"b"


LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- x\n", "++ y\n", "@@ -1 +1 @@\n", "é\f\n"]), max_size=12)


@settings(derandomize=True, deadline=None, database=None)
@given(LINES, LINES, st.integers(0, 3))
def test_whatever_difflib_writes_is_applied_exactly(old, new, context):
    new = new if new != old else [*new, "more\n"]
    [change] = diffs.parse("".join(difflib.unified_diff(old, new, "a/vllm/x.py", "b/vllm/x.py", n=context)))
    assert change.apply("".join(old).encode()) == "".join(new).encode()
