"""The shipped fixes, on the real code that they fix."""

import ast
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
import pytest

from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.builds.releases import MODEL_CONFIG, SAMPLING_PARAMS, TOP_P
from markertrace.runtime_patches.patches import overlay
from markertrace.runtime_patches.patches.catalog import select
from scripts.wheels import unpacked
from tests.patches.trees import EVERY_RELEASE, diff_of, edit, markertrace, small_copy, whole_copy
from tests.releases.environments import site_packages


def test_split_top_p_keeps_the_forced_token_and_leaves_other_rows_as_they_were(tmp_path):
    site = unpacked("0.32.0")
    overlay.apply(small_copy("0.32.0", tmp_path), select(["split-top-p"]))
    command = [sys.executable, "-m", "tests.patches.top_p_rows", site, site / TOP_P, tmp_path / TOP_P]
    exact, stock, patched = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert patched[:3] == exact[:3]
    assert patched[:-3] == stock[:-3]
    assert (stock[-3:], patched[-3:]) == ([[]] * 3, [[7]] * 3)


def generation_config(site, in_the_model, overrides):
    """Runs the patched method itself, without the half minute that importing vLLM takes."""
    module = ast.parse((site / MODEL_CONFIG).read_bytes())
    [method] = [
        node
        for node in ast.walk(module)
        if getattr(node, "name", "") == "try_get_generation_config" and isinstance(node, ast.FunctionDef)
    ]
    found = in_the_model and SimpleNamespace(to_diff_dict=lambda: dict(in_the_model))
    names = {"Any": Any, "try_get_generation_config": lambda *args, **kwargs: found}
    scope = {}
    exec(compile(ast.Module([method], []), MODEL_CONFIG, "exec"), names, scope)

    class Config:
        generation_config, override_generation_config = "auto", overrides

        def __getattr__(self, name):
            return None

    return scope[method.name](Config())


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_eos_override_replaces_the_model_s_ids_and_adds_stop_ids(version, tmp_path):
    overlay.apply(small_copy(version, tmp_path), select(["eos-override"]))
    model = {"eos_token_id": [1, 2], "top_k": 5}
    assert generation_config(tmp_path, model, {"temperature": 0.5}) == model
    assert generation_config(tmp_path, None, {}) == {}
    assert generation_config(tmp_path, None, {"eos_token_id": 0}) == {"eos_token_id": [0]}
    assert generation_config(tmp_path, model, {"eos_token_id": [3]}) == {"eos_token_id": [3], "top_k": 5}
    assert generation_config(tmp_path, model, {"stop_token_ids": [2, 4]})["eos_token_id"] == [1, 2, 4]
    for mistake in ("35", [35, None], True, -1):
        with pytest.raises(ValueError, match="stop_token_ids must be a token id"):
            generation_config(tmp_path, model, {"stop_token_ids": mistake})


def test_eos_override_goes_on_in_its_earlier_version_where_a_fork_changed_the_other_file(tmp_path):
    site = small_copy("0.35.0", tmp_path)
    edit(site / SAMPLING_PARAMS, "# SPDX", "# A fork.\n# SPDX")
    assert "eos-override: fits" in markertrace("patch", "check", site)
    for status in ("applied", "already applied"):
        said = markertrace("patch", "apply", "eos-override", "--site-packages", site)
        assert f"eos-override: {status}, in an earlier version" in said
    assert generation_config(site, None, {"eos_token_id": 0}) == {"eos_token_id": [0]}


@pytest.mark.parametrize("after", [(), ("--after", "eos-override")])
def test_a_users_patch_of_the_other_file_still_applies_with_eos_override(tmp_path, after):
    site, diff, mine = small_copy("0.35.0", tmp_path / "site"), tmp_path / "mine.diff", tmp_path / "mine.json"
    diff.write_text(diff_of(site, SAMPLING_PARAMS, "# SPDX", "# Mine.\n# SPDX"))
    markertrace("patch", "pin", diff, "--against", site, "--output", mine, *after)
    said = markertrace("patch", "apply", "eos-override", mine, "--site-packages", site)
    patched = (site / SAMPLING_PARAMS).read_text()
    assert patched.startswith("# Mine.")
    assert ("markertrace:" in patched, "earlier version" in said) == (bool(after), not after)


@pytest.mark.server
@pytest.mark.parametrize("patched", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_server_honours_the_eos_override_only_once_patched(patched, tmp_path):
    model = write_model(tmp_path / "model")
    ids = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    site = whole_copy(site_packages(sys.executable), tmp_path / "site")
    if patched:
        markertrace("patch", "apply", "eos-override", "--site-packages", site)
    override = json.dumps({"eos_token_id": [ids["c"]], "stop_token_ids": [ids["C"]]})
    flags, env = ["--override-generation-config", override], {"PYTHONPATH": str(site)}
    with CpuServer(model, tmp_path / "server.log", traced=False, flags=flags, env=env) as server:

        def last_of(prompt):
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 4, "return_token_ids": True}
            [choice] = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False).json()[
                "choices"
            ]
            return choice["token_ids"][-1], choice["finish_reason"]

        ends = [last_of("a"), last_of("A")]
    assert ends == (
        [(ids["c"], "stop"), (ids["C"], "stop")] if patched else [(ids["e"], "length"), (ids["E"], "length")]
    )
