"""Sleep level 2 wipes the V2 budget's markers on some releases, and a traced server says so."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from markertrace.format.header import V1, V2
from markertrace.runtime_patches.builds.files import folder_reader
from markertrace.runtime_patches.builds.fingerprints import Sources
from markertrace.runtime_patches.runners.sleep import sleep_wipes_markers
from scripts.wheels import unpacked
from tests.conftest import ROOT
from tests.patches.trees import EVERY_RELEASE
from tests.releases.environments import python_with
from tests.releases.sleep_cycle import CLOSE, FAVOURITE


def worker_of(version, enable_sleep_mode):
    """It has the attributes that the release's worker has."""
    names = Sources(folder_reader(unpacked(version))).names_in("vllm/v1/worker/gpu_worker.py", "Worker")
    config = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=enable_sleep_mode))
    return SimpleNamespace(**dict.fromkeys(names) | {"vllm_config": config})


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_the_warning_is_for_v2_with_sleep_mode_before_034(version):
    worker = worker_of(version, enable_sleep_mode=True)
    assert (sleep_wipes_markers(worker, V1), sleep_wipes_markers(worker, V2)) == (False, version < "0.34")
    assert not sleep_wipes_markers(worker_of(version, enable_sleep_mode=False), V2)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.28.0", "0.33.0"])
def test_a_budget_outlives_level_1_and_not_level_2(version):
    printed = subprocess.check_output([python_with(version), "-m", "tests.releases.sleep_cycle"], cwd=ROOT, text=True)
    assert json.loads(printed.splitlines()[-1]) == [CLOSE, CLOSE, FAVOURITE]
