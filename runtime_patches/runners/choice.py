"""Tells which model runner vLLM chose for a worker."""

from __future__ import annotations

from typing import Any

from markertrace.errors import Refused
from markertrace.runtime_patches.runners.interface import Runner
from markertrace.runtime_patches.runners.refusals import OR_OFF, class_name
from markertrace.runtime_patches.runners.v1 import V1Runner
from markertrace.runtime_patches.runners.v2 import V2Runner

_RUNNERS: tuple[type[Runner[Any]], ...] = (V2Runner, V1Runner)


def runner_of(model_runner: Any) -> Runner[Any]:
    """Raises Refused for one that cannot be traced."""
    kind = type(model_runner)
    if "standalone" in kind.__module__:
        raise Refused(
            f"{class_name(kind)} uses the non-Triton CPU sampler, which has no kernel to observe. Install triton."
        )
    for runner in _RUNNERS:
        if runner.vllm_class in map(class_name, kind.__mro__):
            return runner(model_runner)
    raise Refused(f"{class_name(kind)} is neither of vLLM's GPU model runners, V1 and V2. Use one of them, {OR_OFF}.")
