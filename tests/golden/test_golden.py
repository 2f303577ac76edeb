"""Released rules never change their verdicts, and released traces always open."""

import json
from pathlib import Path

import pytest

from tests.golden.record import RUNS, outcomes


@pytest.mark.parametrize("run", RUNS)
def test_a_recorded_run_keeps_its_verdicts(run):
    folder = Path(__file__).with_name(run)
    recorded = json.loads((folder / "verdicts.json").read_text())
    assert {rules: outcomes(folder, rules) for rules in recorded} == recorded
