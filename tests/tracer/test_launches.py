"""Direct launches give the driver what plain ones do, on the oldest Triton that we support and on the installed one.

The kernels are compiled for a real GPU, and nothing is launched.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version

import pytest

from tests.conftest import ROOT
from tests.selftests.test_command import PLAIN_ENVIRONMENT

OLDEST_TRITON = "3.6.0"
BUDGET_KERNEL = "_thinking_budget_kernel"


def folder_with_triton(wanted):
    """Installed once, under .cache/. It goes in front of the environment's own."""
    folder = ROOT / ".cache" / f"triton-{wanted}"
    uv = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
    installed = subprocess.run([*uv, "--no-deps", "--target", folder, f"triton=={wanted}"], capture_output=True)
    if installed.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot install Triton {wanted}: {installed.stderr}")
    return folder


@pytest.fixture(scope="module", params=[OLDEST_TRITON, version("triton")])
def recorded(request):
    folders = [ROOT] if request.param == version("triton") else [folder_with_triton(request.param), ROOT]
    environment = PLAIN_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-m", "tests.tracer.record_launches"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert request.param.startswith(found["triton"])
    return found


@pytest.mark.parametrize("ring", ["copied", "mapped"])
def test_both_paths_make_the_same_launches_in_the_same_order(recorded, ring):
    steps = recorded[ring]["steps"]
    assert steps["direct"] == steps["plain"]
    assert sum(launch["kernel"] == "gather_slabs" for launch in steps["direct"]) == 10


@pytest.mark.parametrize("ring", ["copied", "mapped"])
def test_each_direct_launch_has_the_binary_and_the_very_pointers_of_a_plain_one(recorded, ring):
    twins, binaries = recorded[ring]["twins"], defaultdict(set)
    assert twins["direct"] == twins["plain"]
    for launch in twins["direct"]:
        binaries[launch["kernel"]].add(launch["binary"])
    # Each kernel needed several, so a launcher that kept to its first would have been caught.
    counts = {kernel: len(found) for kernel, found in binaries.items()}
    assert counts == {BUDGET_KERNEL: 5, "note_stores": 3, "note_no_launch": 2, "gather_slabs": 2}


def test_the_scratch_gets_the_binary_that_then_stores_to_the_logits(recorded):
    binaries = [
        launch["binary"] for launch in recorded["copied"]["steps"]["direct"] if launch["kernel"] == BUDGET_KERNEL
    ]
    on_scratch, on_logits = binaries[::2], binaries[1::2]
    assert (on_scratch, len(set(on_scratch))) == (on_logits, 5)
