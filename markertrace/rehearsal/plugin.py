"""Points vLLM's CPU platform at the rehearsal worker. Does nothing unless MARKERTRACE_REHEARSAL=1."""

from __future__ import annotations

import functools
import os
from typing import Any

WORKER = "markertrace.rehearsal.worker"


@functools.cache
def register() -> None:
    if os.environ.get("MARKERTRACE_REHEARSAL") != "1":
        return
    from vllm.platforms.cpu import CpuPlatform

    stock = CpuPlatform.check_and_update_config

    def keep_gpu_defaults(config: Any) -> None:
        # The CPU platform turns off two things that a GPU server has on: overlapped scheduling and forked workers.
        overlapped = config.scheduler_config.async_scheduling
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = f"{WORKER}.Worker"
        stock(config)
        config.scheduler_config.async_scheduling = overlapped
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method

    CpuPlatform.check_and_update_config = staticmethod(keep_gpu_defaults)
    CpuPlatform.ray_device_key = "NPU"  # Ray places workers by accelerator, and takes a count of these on trust
    CpuPlatform.get_attn_backend_cls = staticmethod(lambda *args, **kwargs: f"{WORKER}.Attention")
