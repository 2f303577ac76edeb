import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    """Built with no installed package in reach, as `make gpu-kit` may be."""
    from gpu_kit.build import RELEASES
    from scripts.wheels import unpacked

    for release in RELEASES:
        unpacked(release)
    folder = tmp_path_factory.mktemp("built") / "kit"
    subprocess.run([sys.executable, "-S", "-m", "gpu_kit.build", folder], cwd=ROOT, check=True)
    return folder
