"""Where live verdicts cannot work, the start is refused by name."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from markertrace.errors import Refused
from markertrace.runtime_patches.builds import comparison
from markertrace.runtime_patches.builds.files import installed_reader
from markertrace.runtime_patches.builds.releases import SCHEDULER
from markertrace.runtime_patches.live import start
from tests.conftest import ROOT


def test_the_rust_front_end(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(Refused, match=r"VLLM_USE_RUST_FRONTEND=1.*unset MARKERTRACE_LIVE"):
        start.check_server()


def test_a_scheduler_that_may_cut_tokens_in_another_way(monkeypatch):
    start.check_server()
    installed = installed_reader()

    def read(path):
        changed = b"new_token_ids = generated_token_ids[1:]"
        return installed(path).replace(b"new_token_ids = generated_token_ids", changed)

    monkeypatch.setattr(comparison, "installed_reader", lambda: read)
    with pytest.raises(Refused, match=f"Scheduler.update_from_output in {SCHEDULER} differs"):
        start.check_server()


@pytest.mark.parametrize("is_live", [False, True])
def test_a_rank_whose_switch_differs_from_the_first_ranks(is_live):
    with pytest.raises(Refused, match="some ranks only"):
        start.check_ranks_agree(SimpleNamespace(broadcast_object=lambda own: not own), is_live)


def test_a_front_end_that_cannot_be_set_up_does_not_go_on_without(monkeypatch):
    monkeypatch.setenv("MARKERTRACE_LIVE", "1")
    with pytest.raises(Refused, match="could not be set up"):
        start._follow(SimpleNamespace())


def test_a_trace_alone_hooks_nothing_for_live_verdicts():
    code = """
import sys
from markertrace.runtime_patches import plugin
plugin.register()
from vllm.v1.core.sched.scheduler import Scheduler
from markertrace.runtime_patches.frontend import hooks
assert not hasattr(Scheduler.update_from_output, "__wrapped__") and "live verdicts" not in hooks._factories
assert "markertrace.runtime_patches.live" not in sys.modules
"""
    env = os.environ | {"MARKERTRACE": "1", "MARKERTRACE_LIVE": ""}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, check=True)
