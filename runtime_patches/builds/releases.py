"""What the tracer needs of vLLM, and how each supported release provides it.

`releases.json` holds the measured half. `scripts/pin_releases.py` writes it from the released wheels.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCHEMA = "markertrace-releases/1"
PINS = Path(__file__).with_name("releases.json")
SUPPORTED = ("0.30.0", "0.32.0", "0.33.0", "0.35.0")

BUDGET = "vllm/v1/worker/gpu/sample/thinking_budget.py"
SAMPLER = "vllm/v1/worker/gpu/sample/sampler.py"
RUNNER = "vllm/v1/worker/gpu/model_runner.py"
WORKER = "vllm/v1/worker/worker_base.py"
TOP_P = "vllm/v1/sample/ops/topk_topp_triton.py"
MODEL_CONFIG = "vllm/config/model.py"
SAMPLING_PARAMS = "vllm/sampling_params.py"
OUTPUT_PROCESSOR = "vllm/v1/engine/output_processor.py"
ASYNC_ENGINE = "vllm/v1/engine/async_llm.py"
OFFLINE_ENGINE = "vllm/v1/engine/llm_engine.py"
ASYNC_OUTPUT = "vllm/v1/worker/gpu/async_utils.py"
SCHEDULER = "vllm/v1/core/sched/scheduler.py"
OUTPUTS = "vllm/outputs.py"
APPLICATION = "vllm/entrypoints/launchers/app.py"
MIDDLEWARE = "vllm/entrypoints/serve/middleware/register.py"

WATCHED_FILES: tuple[str, ...] = (BUDGET, SAMPLER, RUNNER, WORKER, TOP_P, MODEL_CONFIG, SAMPLING_PARAMS)


@dataclass(frozen=True)
class Hook:
    """A function of vLLM that the tracer wraps or relies on."""

    file: str
    name: str
    #: The parameters that it must begin with. This is set where any body will do, because the tracer only wraps
    #: the call and reads device state afterwards. Otherwise the body must have a pinned fingerprint.
    leading: tuple[str, ...] | None = None


HOOKS = (
    Hook(BUDGET, "_thinking_budget_kernel"),
    Hook(BUDGET, "apply_thinking_budget"),
    Hook(BUDGET, "_load_effective_token"),
    Hook(BUDGET, "ThinkingBudgetState.apply"),
    Hook(SAMPLER, "Sampler.apply_sampling_params"),
    Hook(RUNNER, "GPUModelRunner.sample"),
    Hook(RUNNER, "GPUModelRunner.add_requests"),
    Hook(RUNNER, "GPUModelRunner.finish_requests"),
    Hook(RUNNER, "GPUModelRunner.postprocess_sampled", ("self", "idx_mapping", "sampled_tokens", "num_sampled")),
    Hook(RUNNER, "GPUModelRunner.load_model", ("self",)),
    Hook(RUNNER, "GPUModelRunner.shutdown", ("self",)),
    Hook(WORKER, "WorkerWrapperBase.init_device", ("self",)),
)


@dataclass(frozen=True)
class HookGroup:
    """The functions that one feature needs besides HOOKS. A build that differs in them is traced, less that feature."""

    name: str
    hooks: tuple[Hook, ...]


FRONT_END = HookGroup(
    "front end",
    (
        Hook(OUTPUT_PROCESSOR, "RequestState._new_completion_output"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.abort_requests"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.add_request", ("self", "request")),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor._finish_request", ("self", "req_state")),
        Hook(ASYNC_ENGINE, "AsyncLLM.__init__", ("self", "vllm_config")),
        Hook(OFFLINE_ENGINE, "LLMEngine.__init__", ("self", "vllm_config")),
    ),
)
LIVE = HookGroup(
    "live verdicts",
    (
        # The order of our copy and vLLM's wait for the device rests on these three bodies.
        Hook(RUNNER, "GPUModelRunner.sample_tokens"),
        Hook(ASYNC_OUTPUT, "AsyncOutput.__init__"),
        Hook(ASYNC_OUTPUT, "AsyncOutput.get_output"),
        # A note fits its tokens only if these two keep the first rows of a step, in order.
        Hook(SCHEDULER, "Scheduler.update_from_output"),
        Hook(OUTPUT_PROCESSOR, "OutputProcessor.process_outputs"),
        Hook(OUTPUTS, "RequestOutput.add"),
        # The first must call the second, which is wrapped to add our middleware.
        Hook(APPLICATION, "build_app"),
        Hook(MIDDLEWARE, "init_entrypoints_middleware", ("args", "app")),
    ),
)
GROUPS = (FRONT_END, LIVE)
#: Every function that has a pin, unless any body will do.
ALL_HOOKS = (*HOOKS, *(hook for group in GROUPS for hook in group.hooks))


@dataclass(frozen=True)
class Function:
    fingerprint: str
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Release:
    version: str
    torch: str
    functions: Mapping[str, Function]
    files: Mapping[str, str]


@functools.cache
def listed() -> tuple[Release, ...]:
    """The supported releases, oldest first."""
    releases = json.loads(PINS.read_bytes())["releases"]
    return tuple(_release(version, pins) for version, pins in releases.items())


def _release(version: str, pins: Mapping[str, Any]) -> Release:
    functions = {
        name: Function(function["fingerprint"], tuple(function["parameters"]))
        for name, function in pins["functions"].items()
    }
    return Release(version, pins["torch"], functions, pins["files"])
