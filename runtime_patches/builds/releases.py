"""The listed releases of vLLM, the files that matter in them, and the pins of their functions.

`scripts/pin_releases.py` writes `releases.json` from the released wheels.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SCHEMA = "markertrace-releases/2"
PINS = Path(__file__).with_name("releases.json")
#: The last patch release of each minor, oldest first.
SUPPORTED = (
    "0.24.0", "0.25.1", "0.26.0", "0.27.1", "0.28.0", "0.29.0",
    "0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0",
)  # fmt: skip
SUPPORTED_RANGE = f"{SUPPORTED[0]} to {SUPPORTED[-1]}"

BUDGET = "vllm/v1/worker/gpu/sample/thinking_budget.py"
SAMPLER = "vllm/v1/worker/gpu/sample/sampler.py"
RUNNER = "vllm/v1/worker/gpu/model_runner.py"

V1_BUDGET = "vllm/v1/sample/thinking_budget_state.py"
V1_SAMPLER = "vllm/v1/sample/sampler.py"
V1_REJECTION_SAMPLER = "vllm/v1/sample/rejection_sampler.py"
V1_RUNNER = "vllm/v1/worker/gpu_model_runner.py"

WORKER = "vllm/v1/worker/worker_base.py"
TOP_P = "vllm/v1/sample/ops/topk_topp_triton.py"
MODEL_CONFIG = "vllm/config/model.py"
SAMPLING_PARAMS = "vllm/sampling_params.py"

OUTPUT_PROCESSOR = "vllm/v1/engine/output_processor.py"
SCHEDULER = "vllm/v1/core/sched/scheduler.py"
#: Builds the HTTP application, from 0.29 on.
APPLICATION = "vllm/entrypoints/launchers/app.py"

_SHARED_FILES = (WORKER, TOP_P, MODEL_CONFIG, SAMPLING_PARAMS)
#: The files that a worker hashes, by its runner.
V1_FILES = (V1_BUDGET, V1_SAMPLER, V1_REJECTION_SAMPLER, V1_RUNNER, *_SHARED_FILES)
V2_FILES = (BUDGET, SAMPLER, RUNNER, *_SHARED_FILES)
#: Those of both. Not every release has them all.
WATCHED_FILES = tuple(dict.fromkeys([*V2_FILES, *V1_FILES]))


@dataclass(frozen=True)
class Function:
    fingerprint: str
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Release:
    version: str
    torch: str
    #: The model runners that have a thinking budget.
    runners: tuple[str, ...]
    #: By `Hook.key`.
    functions: Mapping[str, Function]


@functools.cache
def listed() -> tuple[Release, ...]:
    """The supported releases, oldest first."""
    pins = json.loads(PINS.read_bytes())
    functions: dict[str, dict[str, Function]] = {version: {} for version in pins["releases"]}
    for key, bodies in pins["functions"].items():
        for body in bodies:
            for version in body["releases"]:
                functions[version][key] = Function(body["fingerprint"], tuple(body["parameters"]))
    return tuple(
        Release(version, release["torch"], tuple(release["runners"]), functions[version])
        for version, release in pins["releases"].items()
    )
