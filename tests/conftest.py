import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from markertrace.selftests import interpreter, loading

ROOT = Path(__file__).resolve().parent.parent

# Triton reads this as kernels are imported, so it cannot wait for a fixture.
if not Path("/dev/nvidiactl").exists() and os.environ.get("MARKERTRACE_REQUIRE_GPU") != "1":
    os.environ.update(interpreter.ENVIRONMENT)
os.environ["VLLM_NO_USAGE_STATS"] = "1"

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


@pytest.fixture(scope="session")
def device():
    """Where vLLM's kernels run in this process: a GPU if there is one, or else the interpreter.

    They are the installed vLLM's, or those of the unpacked wheel that MARKERTRACE_TEST_VLLM_SOURCE names.
    """
    return _open_device()


def pytest_sessionstart():
    if os.environ.get("MARKERTRACE_TEST_VLLM_SOURCE"):  # before a test's module can import the installed vLLM
        _open_device()


@functools.cache
def _open_device():
    source = os.environ.get("MARKERTRACE_TEST_VLLM_SOURCE")
    return loading.open_device("cpu" if interpreter.is_active() else "cuda", Path(source) if source else None)[0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            required = os.environ.get("MARKERTRACE_REQUIRE_GPU") == "1"
            (pytest.fail if required else pytest.skip)("there is no CUDA device")
