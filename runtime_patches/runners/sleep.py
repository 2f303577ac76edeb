"""The fault by which sleep level 2 wipes the V2 budget's markers, in vLLM 0.28 to 0.33.

V2 keeps the markers' ids on the device, and makes them while the weights load, so they lie in the weights' memory pool.
Level 2 discards that whole pool, and waking restores only the model's buffers. From 0.34 it discards only parameters.
V1 keeps the ids on the host.
"""

from __future__ import annotations

from typing import Any

from markertrace.format.header import V2

SLEEP_WARNING = (
    "warning: on this vLLM, sleep level 2 wipes the thinking budget's markers, so budgets stop working after it. "
    "Sleep at level 1, set VLLM_USE_V2_MODEL_RUNNER=0, or serve vLLM 0.34 or later."
)
#: A worker has this attribute where it discards the whole pool, and so has to save the model's buffers.
_SAVED_BUFFERS = "_sleep_saved_buffers"


def sleep_wipes_markers(worker: Any, runner: str) -> bool:
    return runner == V2 and hasattr(worker, _SAVED_BUFFERS) and worker.vllm_config.model_config.enable_sleep_mode
