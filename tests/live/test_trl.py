"""Real training steps of examples/trl/grpo.py, with TRL's trainer and vLLM in one process. `make test-trl` runs it."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import ENVIRONMENT, free_port
from tests.server.client import CLOSE, OPEN

pytestmark = [
    pytest.mark.slow,
    pytest.mark.server,
    pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="needs TRL, which `make test-trl` installs"),
]
#: The script's budget is 3, and the first token opens the reasoning.
BUDGET_RUNS_OUT = 4


def test_forced_tokens_get_no_gradient_and_all_others_do(tmp_path):
    command = [sys.executable, Path(__file__).with_name("trl_step.py"), write_model(tmp_path / "tiny"), tmp_path]
    local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=os.environ | ENVIRONMENT | local, check=True, timeout=900)
    result = json.loads((tmp_path / "result.json").read_text())

    closes = []
    for completion in result["completions"]:
        assert completion["tokens"][0] == OPEN
        close = completion["tokens"].index(CLOSE)
        without_gradient = [index for index, gradient in enumerate(completion["gradients"]) if gradient == 0]
        assert without_gradient == ([close] if close == BUDGET_RUNS_OUT else [])
        closes.append(close)
    print(f"{closes.count(BUDGET_RUNS_OUT)} of {len(closes)} closes were forced")
    assert len(closes) == 16
    assert min(closes) < BUDGET_RUNS_OUT == max(closes), "There must be sampled closes as well as forced ones."
    assert result["weights_moved_by"] > 0
