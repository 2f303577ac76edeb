"""What start-up refuses of a V1 runner. The class stands in for vLLM's, which the installed release lacks."""

from types import SimpleNamespace

import pytest
import torch

from markertrace.errors import Refused
from markertrace.runtime_patches.runners.choice import runner_of

METHODS = ("_update_states", "_prepare_inputs", "_sample", "_bookkeeping_sync", "sample_tokens")
Stock = type("GPUModelRunner", (), {"__module__": "vllm.v1.worker.gpu_model_runner", **dict.fromkeys(METHODS)})


def runner(kind=Stock):
    made = kind()
    made.seq_lens, made.discard_request_mask = torch.zeros(1), SimpleNamespace(gpu=torch.zeros(1))
    budget = SimpleNamespace(_state={})
    made.input_batch = SimpleNamespace(sampling_metadata=SimpleNamespace(thinking_budget_state_holder=budget))
    return runner_of(made)


def test_a_subclass_that_replaces_nothing_is_taken_as_v1():
    found = runner(type("Sub", (Stock,), {}))
    found.check()
    assert found.name == "v1"


@pytest.mark.parametrize("method", METHODS)
def test_a_subclass_that_replaces_an_observed_method_is_refused(method):
    with pytest.raises(Refused, match=f"Own replaces the runner's {method}"):
        runner(type("Own", (Stock,), {method: None})).check()


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(Refused, match=r"On ROCm.*VLLM_USE_V2_MODEL_RUNNER=1"):
        runner().check()


def test_a_runner_that_made_no_budget_is_refused():
    found = runner()
    found.model_runner.input_batch.sampling_metadata.thinking_budget_state_holder = None
    with pytest.raises(Refused, match=r"has no input_batch\.sampling_metadata\.thinking_budget_state_holder"):
        found.check()


def test_a_sampler_that_a_model_swaps_in_is_refused():
    found = runner()
    found.model_runner.sampler = {}
    with pytest.raises(Refused, match=r"samples with builtins\.dict"):
        found.check_samplers()
