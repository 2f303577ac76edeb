import tarfile

import pytest

from tests.studies.eos_runs import RECORDING


@pytest.fixture(scope="session")
def recorded_runs(tmp_path_factory):
    """A folder with the published bundles of real CPU servers, as eos_runs.py names them."""
    folder = tmp_path_factory.mktemp("runs")
    with tarfile.open(RECORDING) as archive:
        archive.extractall(folder, filter="data")
    return folder
