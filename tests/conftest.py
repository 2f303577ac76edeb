import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parent.parent

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def evidence():
    """The folder of the one real GPU trace, which is not part of this repository."""
    folder = ROOT.parent / "shared" / "evidence" / "2026-10-26-marker-gpu-trace"
    if not folder.is_dir():
        pytest.skip("the real GPU evidence is not beside this checkout")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            required = os.environ.get("MARKERTRACE_REQUIRE_GPU") == "1"
            (pytest.fail if required else pytest.skip)("there is no CUDA device")
