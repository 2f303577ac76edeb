"""Released rules never change their verdicts, and released traces always open."""

import json
from pathlib import Path

import pytest

from tests.golden.record import RULE_SETS, RUNS, outcomes


@pytest.mark.parametrize("rules", RULE_SETS)
@pytest.mark.parametrize("run", RUNS)
def test_a_recorded_run_keeps_its_verdicts(run, rules):
    folder = Path(__file__).with_name(run)
    assert outcomes(folder, rules) == json.loads((folder / "verdicts.json").read_text())[rules]
