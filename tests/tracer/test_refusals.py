from types import SimpleNamespace

import pytest

from markertrace.errors import Refused
from markertrace.runtime_patches.runners import refusals
from markertrace.runtime_patches.runners.choice import runner_of
from markertrace.runtime_patches.runners.v2 import V2Runner


def test_the_non_triton_cpu_runner_and_sampler_are_refused_by_name(device):
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    with pytest.raises(Refused, match="StandaloneCPUModelRunner uses the non-Triton CPU sampler"):
        runner_of(object.__new__(StandaloneCPUModelRunner))


def test_any_other_runner_is_refused():
    with pytest.raises(Refused, match=r"builtins\.object is neither of vLLM's GPU model runners"):
        runner_of(object())


def test_a_runner_that_samples_in_its_own_way_is_refused(device):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    class OwnRunner(GPUModelRunner):
        def sample(self): ...

    runner_of(object.__new__(GPUModelRunner)).check()
    with pytest.raises(Refused, match="OwnRunner replaces the runner's sample"):
        runner_of(object.__new__(OwnRunner)).check()


def test_a_sampler_that_a_model_swaps_in_is_refused():
    with pytest.raises(Refused, match=r"samples with builtins\.dict"):
        V2Runner(SimpleNamespace(sampler={}, rejection_sampler=None)).check_samplers()


@pytest.mark.parametrize(
    ("part", "setting", "said"),
    [
        ("model_config", {"runner_type": "pooling"}, "pooling model"),
        ("model_config", {"is_diffusion": True}, "Diffusion"),
        ("reasoning_config", {"reasoning_end_token_ids": None}, "--reasoning-parser"),
        ("parallel_config", {"prefill_context_parallel_size": 2}, "Prefill context"),
        ("parallel_config", {"enable_elastic_ep": True}, "Elastic expert parallelism"),
    ],
)
def test_settings_that_cannot_be_traced_are_refused_by_name(part, setting, said):
    markers = {f"{name}_token_ids": [1] for name in ("reasoning_start", "reasoning_end", "natural_reasoning_end")}
    config = SimpleNamespace(
        model_config=SimpleNamespace(runner_type="generate", is_diffusion=False),
        reasoning_config=SimpleNamespace(**markers),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=1),
        speculative_config=None,
    )
    refusals.check_config(config)
    vars(getattr(config, part)).update(setting)
    with pytest.raises(Refused, match=said):
        refusals.check_config(config)


def test_vllm_still_has_the_name_that_elastic_expert_parallelism_is_refused_by(device):
    """Older releases lack the setting, so the refusal would pass in silence if it were renamed."""
    from vllm.config import ParallelConfig

    assert ParallelConfig().enable_elastic_ep is False
