import ast
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from markertrace.errors import Refused
from markertrace.format.header import V1, V2, Build
from markertrace.plans.servers import requirements
from markertrace.runtime_patches.builds import releases
from markertrace.runtime_patches.builds.comparison import why_unrecognised
from markertrace.runtime_patches.builds.files import folder_reader, hash_of
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.builds.ledger import ACCEPTED
from markertrace.runtime_patches.builds.needs import FRONT_END, RUNNERS
from markertrace.runtime_patches.builds.releases import BUDGET, RUNNER, V1_BUDGET, V1_RUNNER, WATCHED_FILES, listed
from markertrace.runtime_patches.patches import overlay
from markertrace.runtime_patches.patches.catalog import catalog, earlier_versions, fixes
from markertrace.runtime_patches.patches.check import check
from markertrace.runtime_patches.patches.identify import identify
from markertrace.runtime_patches.patches.targets import open_target
from scripts import pin_releases
from scripts.wheels import unpacked
from tests.patches.trees import EVERY_RELEASE, change_the_kernel, edit, make_fork, markertrace, small_copy, snapshot


@pytest.fixture
def site(tmp_path):
    return small_copy("0.35.0", tmp_path / "site")


def definition(site, file, dotted):
    """The lines of a file, and the node of one function in it."""
    lines = (site / file).read_text().splitlines(keepends=True)
    node = ast.parse("".join(lines))
    for name in dotted.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return lines, node


def take_function(site, version, file, dotted):
    """Give the build another release's body for one function, as a nightly has."""
    (lines, node), (other_lines, other) = definition(site, file, dotted), definition(unpacked(version), file, dotted)
    lines[node.lineno - 1 : node.end_lineno] = other_lines[other.lineno - 1 : other.end_lineno]
    (site / file).write_text("".join(lines))


def checked(site, exit=0):
    return json.loads(markertrace("patch", "check", site, "--json", exit=exit))


def statuses(result):
    return result["runners"][V1]["status"], result["runners"][V2]["status"]


def add_a_statement(site, hook):
    lines, node = definition(site, hook.file, hook.name)
    lines.insert(node.end_lineno, " " * node.body[0].col_offset + "pass\n")
    (site / hook.file).write_text("".join(lines))


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_a_releases_pins_are_those_of_its_wheel(version):
    assert pin_releases.measure(version) in listed()


@pytest.mark.slow
def test_the_pins_are_those_of_the_released_wheels():
    assert releases.PINS.read_bytes() == pin_releases.release_pins()


def test_the_manifests_hold_the_diffs_beside_them():
    for fix in fixes():
        assert list(fix.diff) == (pin_releases.PATCHES / f"{fix.name}.diff").read_text().splitlines()
        assert set(fix.paths) <= set(WATCHED_FILES)


@pytest.mark.slow
@pytest.mark.parametrize("fix", pin_releases.FIXES, ids=lambda fix: fix[0])
def test_the_manifests_are_those_of_the_released_wheels(fix):
    assert (pin_releases.PATCHES / f"{fix[0]}.json").read_bytes() == pin_releases.manifest(*fix)


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_each_release_is_traceable_with_every_feature_on_each_runner_that_has_a_budget(version):
    result = check(open_target(unpacked(version)))
    assert result.status == "traceable"
    assert {name: runner.status for name, runner in result.runners.items()} == {
        V1: "traceable" if version < "0.34" else "absent",
        V2: "traceable" if version >= "0.28" else "no budget",
    }
    for name, runner in result.runners.items():
        if build := runner.build:
            assert version in build.releases
            assert (build.unlisted, build.mixed, build.patches, build.overlay) == (False, False, (), False)
            assert (build.files, runner.without, runner.unchecked) == (RUNNERS[name].hashed_files, {}, ())


def test_an_accepted_file_can_name_each_function_without_its_file():
    names = [hook.name for runner in RUNNERS.values() for hook in runner.tracing.pinned_hooks]
    assert len(names) == len(set(names))


def test_v2_is_refused_where_it_has_no_budget():
    with pytest.raises(Refused, match=r"0\.24\.0 has no thinking budget on the V2 .* VLLM_USE_V2_MODEL_RUNNER=0"):
        identify(unpacked("0.24.0"), V2)


def test_a_release_from_before_the_budgets_holder_is_refused_by_name(tmp_path):
    site = small_copy("0.24.0", tmp_path)
    (site / V1_BUDGET).unlink()
    edit(site / "vllm/_version.py", "'0.24.0'", "'0.20.2'")
    assert "vLLM 0.20.2 cannot be traced" in checked(site, exit=1)["reason"]
    assert "Releases before 0.21" in markertrace("patch", "check", site, "--accept", exit=1)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.22.1", "0.23.0"])
def test_a_release_just_before_the_listed_ones_is_left_to_accept(version, tmp_path):
    site = small_copy(version, tmp_path, RUNNERS[V1].tracing)
    assert "--accept" in checked(site, exit=1)["reason"]
    assert "unlisted build" in markertrace("patch", "check", site, "--accept")


@pytest.mark.parametrize(
    ("older", "newer", "runner", "file", "function"),
    [
        ("0.33.0", "0.35.0", V2, RUNNER, "GPUModelRunner.finish_requests"),
        pytest.param("0.25.1", "0.26.0", V1, V1_RUNNER, "GPUModelRunner._update_states", marks=pytest.mark.slow),
    ],
)
def test_a_nightly_that_mixes_two_releases_needs_no_accept(older, newer, runner, file, function, tmp_path):
    site = small_copy(older, tmp_path)
    take_function(site, newer, file, function)
    build = identify(site, runner)
    assert (build.mixed, build.unlisted, len(build.releases), build.releases[0]) == (True, False, 2, older)
    assert f"a mix of those of {older} and " in markertrace("patch", "check", site)


def test_a_change_in_v1_leaves_a_build_traceable_on_v2_and_can_be_accepted(tmp_path):
    site = small_copy("0.30.0", tmp_path)
    edit(site / V1_BUDGET, "1e9", "2e9")
    result = checked(site)
    assert statuses(result) == ("refused", "traceable")
    assert "_apply_forcing_to_logits" in result["runners"][V1]["reason"]
    markertrace("patch", "check", site, "--accept")
    assert (identify(site, V1).unlisted, identify(site, V2).unlisted) == (True, False)


def test_a_change_in_v2_refuses_the_build_and_leaves_v1_traceable(tmp_path):
    change_the_kernel(small_copy("0.30.0", tmp_path))
    assert statuses(checked(tmp_path, exit=1)) == ("traceable", "refused")


@pytest.mark.parametrize(
    ("file", "old", "new", "field"),
    [
        ("vllm/config/parallel.py", "data_parallel_index", "other", "ParallelConfig.data_parallel_index"),
        ("vllm/v1/worker/gpu/states.py", "self.total_len", "self.other", "RequestState.total_len"),
        ("vllm/utils/platform_utils.py", "def is_uva_available", "def other", "is_uva_available"),
    ],
)
def test_a_missing_field_is_refused_by_name_and_cannot_be_accepted(file, old, new, field, tmp_path):
    site = small_copy("0.35.0", tmp_path, RUNNERS[V2].tracing)
    (site / file).write_text((site / file).read_text().replace(old, new))
    assert f"{field} in {file} is missing" in markertrace("patch", "check", site, "--accept", exit=1)
    (site / file).unlink()
    assert checked(site)["runners"][V2]["unchecked"] == [file]


@pytest.mark.parametrize("hook", FRONT_END.hooks, ids=lambda hook: hook.name)
def test_a_change_in_a_group_is_named_and_leaves_the_build_traceable(tmp_path, hook):
    site = small_copy("0.35.0", tmp_path, FRONT_END)
    add_a_statement(site, hook)
    expected = "" if hook.leading else f"{hook.name} in {hook.file} differs from 0.35.0's"
    assert why_unrecognised(FRONT_END, sources=Sources(folder_reader(site))) == expected
    (site / hook.file).unlink()
    assert f"{hook.name} in {hook.file} is missing" in why_unrecognised(FRONT_END, sources=Sources(folder_reader(site)))
    assert identify(site).releases == ("0.35.0",)


@pytest.mark.parametrize("name", ["this", "python3.11", "python3.12", "python3.13"])
def test_any_python_recognises_a_release_with_its_standard_library_alone(name):
    python = sys.executable if name == "this" else shutil.which(name)
    if python is None or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"no {name} on PATH")
    script = (
        "import sys, pathlib; sys.path.insert(0, sys.argv[1]);"
        "from markertrace.runtime_patches.patches.identify import identify;"
        "print(*(identify(pathlib.Path(folder)).releases[-1] for folder in sys.argv[2:]))"
    )
    versions = ["0.24.0", "0.30.0", "0.33.0", "0.35.0"]
    command = [python, "-ISB", "-c", script, Path(__file__).parents[2], *map(unpacked, versions)]
    assert subprocess.check_output(command, text=True).split() == versions


def test_a_fork_with_its_own_version_and_commit_step_needs_no_accept(tmp_path):
    said = markertrace("patch", "check", make_fork(small_copy("0.30.0", tmp_path)))
    assert "traceable: vLLM 0.1.dev21830" in said
    assert "those of 0.30.0" in said


def test_comments_docstrings_and_layout_do_not_count(site):
    edit(site / BUDGET, "ctx: LogitsContext) -> None:\n", 'ctx: LogitsContext,\n) -> None:  # A.\n        """B."""\n')
    assert identify(site).releases == ("0.35.0",)


@pytest.mark.parametrize("hook", RUNNERS[V2].tracing.hooks, ids=lambda hook: hook.name)
def test_a_changed_body_is_refused_by_name_unless_the_tracer_only_wraps_it(site, hook):
    add_a_statement(site, hook)
    if hook.leading:
        assert identify(site).releases == ("0.35.0",)
    else:
        with pytest.raises(Refused, match=f"{hook.name} in {hook.file} differs from 0.35.0's.*--accept"):
            identify(site)


@pytest.mark.parametrize(
    "ending",
    [
        "apply_thinking_budget = print",
        "from elsewhere import faster as apply_thinking_budget",
        "if True:\n    def apply_thinking_budget(): ...",
        "ThinkingBudgetState.apply = print",
    ],
)
def test_a_function_that_is_replaced_further_down_counts_as_changed(site, ending):
    with open(site / BUDGET, "a") as file:
        file.write(f"\n{ending}\n")
    with pytest.raises(Refused, match=r"apply\w* in .* differs"):
        identify(site)


def test_an_accepted_build_is_unlisted_until_it_changes_again(site):
    change_the_kernel(site)
    refused = json.loads(markertrace("patch", "check", site, "--json", exit=1))
    assert [difference["function"] for difference in refused["differences"]] == ["_thinking_budget_kernel"]
    assert "unlisted build" in markertrace("patch", "check", site, "--accept")
    build = identify(site)
    assert (build.unlisted, build.releases, build.overlay) == (True, (), False)
    edit(site / BUDGET, "2.0e9", "3.0e9")
    with pytest.raises(Refused, match="_thinking_budget_kernel"):
        identify(site)


def test_accepting_a_listed_release_writes_nothing(site):
    markertrace("patch", "check", site, "--accept")
    assert not (site / ACCEPTED).exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        (BUDGET, "def _thinking_budget_kernel(", "def _thinking_budget_kernel(extra,", "kernel in .* takes .extra"),
        (BUDGET, "def _thinking_budget_kernel(", "def _other_kernel(", "kernel in .* is missing"),
        (RUNNER, "def postprocess_sampled(\n        self,", "def postprocess_sampled(self, batch,", "takes .self, ba"),
        (RUNNER, "class GPUModelRunner", "class class", "is not Python"),
    ],
)
def test_another_signature_cannot_be_accepted(site, file, old, new, problem):
    edit(site / file, old, new)
    before = snapshot(site)
    markertrace("patch", "check", site, "--accept", exit=1)
    assert snapshot(site) == before
    with pytest.raises(Refused, match=problem):
        identify(site)


def test_a_wheel_a_package_and_an_environment_are_all_checked(tmp_path):
    site = small_copy("0.33.0", tmp_path / "env/lib/python3.12/site-packages")
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for path in site.rglob("*.py"):
            wheel.write(path, path.relative_to(site))
    for target in (tmp_path / "vllm.whl", site / "vllm", tmp_path / "env"):
        result = json.loads(markertrace("patch", "check", target, "--json"))
        assert result["version"] == "0.33.0"
        assert result["fixes"] == {"split-top-p": "not needed", "eos-override": "fits", "budget-row": "fits"}
    assert "cannot be written to" in markertrace("patch", "check", tmp_path / "vllm.whl", "--accept", exit=2)
    assert "is not a wheel" in markertrace("patch", "check", site / BUDGET, exit=2)


def test_checking_the_installed_vllm_imports_neither_it_nor_torch():
    said = markertrace("patch", "check", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "vllm"}


def test_split_top_p_as_the_first_release_pinned_it_is_not_applied_again(tmp_path):
    site, [earlier] = small_copy("0.32.0", tmp_path), earlier_versions("split-top-p")
    assert earlier.digest == "sha256:d5b47597645bc85636e207cd950412742420562afc3811c30b07fe4925acbaf0"
    overlay.apply(site, [earlier])
    said = markertrace("patch", "apply", "split-top-p", "--site-packages", site)
    assert said == "split-top-p: already applied\n"


@pytest.mark.parametrize(("version", "does_without"), [("0.32.0", False), ("0.33.0", True)])
def test_a_plan_knows_by_hash_whether_a_build_needs_a_patch(version, does_without):
    found, read = identify(unpacked(version)), folder_reader(unpacked(version))
    assert found.releases == ("0.32.0", "0.33.0")
    sources = {path: hash_of(read, path) for path in found.files}
    build = Build(vllm=version, releases=found.releases, unlisted=False, patches=(), sources=sources)
    assert requirements._does_without(build, catalog()["split-top-p"]) == does_without
