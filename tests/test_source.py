"""Which edits change which of markertrace's hashes of itself. Each is tried on a copy of the source."""

import json
import shutil
import subprocess
import sys

import pytest

from markertrace import source
from scripts.wheels import unpacked

#: The hashes as a receipt, a trace's header and a patch state them. Only the versions of torch and Triton are made up.
MEASURE = """
import json, sys, types
from pathlib import Path

sys.modules["torch"] = sys.modules["triton"] = types.SimpleNamespace(__version__="0")

from markertrace import source
from markertrace.analyzers.analysis import analyzer_sha256
from markertrace.runtime_patches.patches.payload import Payload
from markertrace.runtime_patches.patches.provenance import describe_build

hashes = {
    "analyzer": analyzer_sha256(),
    "header": describe_build(Path(sys.argv[1]), "0").sources["markertrace"],
    "payload": Payload().digest,
    "all": source.hash_of_files(source.all_files()),
}
print(json.dumps([hashes, list(Payload().files)]))
"""
EVERY_HASH = {"analyzer", "header", "payload", "all"}
ALL_BUT_THE_ANALYZERS = EVERY_HASH - {"analyzer"}


def install(folder):
    """The source as a wheel lays it out."""
    for name, path in source.all_files().items():
        (folder / "markertrace" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / "markertrace" / name)
    return folder


def measure(folder):
    command = [sys.executable, "-S", "-E", "-c", MEASURE, unpacked("0.35.0")]
    return json.loads(subprocess.check_output(command, cwd=folder))


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    hashes, _ = measure(install(tmp_path_factory.mktemp("unedited")))
    return hashes


@pytest.fixture
def edit(tmp_path, unedited):
    """Adds a line to a file, and gives the names of the hashes that changed, and the payload's files."""

    def edit(name):
        path = install(tmp_path) / "markertrace" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("\n")
        hashes, payload = measure(tmp_path)
        return {kind for kind in hashes if hashes[kind] != unedited[kind]}, payload

    return edit


def test_a_checkout_and_its_installed_copy_have_the_same_hashes(unedited):
    assert unedited["all"] == source.hash_of_files(source.all_files())
    assert unedited["analyzer"] == source.hash_of_files(source.analyzer_files())


@pytest.mark.parametrize(
    ("name", "hashes"),
    [
        ("analyzers/new/deeper/rule.py", EVERY_HASH),
        ("new/table.json", EVERY_HASH),
        ("runtime_patches/new/hook.py", ALL_BUT_THE_ANALYZERS),
        ("selftests/new/kernel.cu", ALL_BUT_THE_ANALYZERS),
        ("plans/new/step.py", {"all"}),
        ("runtime_patches/image/new/engine.py", {"all"}),
        ("plans/my-own.toml", set()),
        ("analyzers/.hidden/draft.py", set()),
    ],
)
def test_a_new_file_in_a_new_folder_is_covered(edit, name, hashes):
    changed, payload = edit(name)
    assert changed == hashes
    assert (f"markertrace/{name}" in payload) == ("payload" in hashes)


@pytest.mark.parametrize(
    ("name", "hashes"),
    [
        ("runtime_patches/builds/fingerprints.py", ALL_BUT_THE_ANALYZERS),
        ("runtime_patches/builds/releases.json", ALL_BUT_THE_ANALYZERS),
        ("format/roles.py", EVERY_HASH),
        ("analyzers/verdicts/comparison.py", EVERY_HASH),
        ("analyzers/receipts/table.py", ALL_BUT_THE_ANALYZERS),
        ("report/page.css", {"all"}),
    ],
)
def test_an_edit_changes_the_hashes_of_what_it_can_affect(edit, name, hashes):
    assert name in source.all_files()
    changed, _ = edit(name)
    assert changed == hashes


def test_a_hash_covers_names_as_well_as_contents(tmp_path):
    (tmp_path / "file").write_text("text")
    assert source.hash_of_files({"one.py": tmp_path / "file"}) != source.hash_of_files({"other.py": tmp_path / "file"})
