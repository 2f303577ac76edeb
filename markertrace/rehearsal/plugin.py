"""Points vLLM's CPU platform at the rehearsal worker. Does nothing unless MARKERTRACE_REHEARSAL=1."""

from __future__ import annotations

import functools
import os
from typing import Any

WORKER = "markertrace.rehearsal.worker"


def _is_on() -> bool:
    return os.environ.get("MARKERTRACE_REHEARSAL") == "1"


def platform() -> str | None:
    """The `vllm.platform_plugins` entry. Before 0.28, the GPU wheel ignores VLLM_TARGET_DEVICE=cpu."""
    return "vllm.platforms.cpu.CpuPlatform" if _is_on() else None


@functools.cache
def register() -> None:
    if not _is_on():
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
        # The interpreter has nothing to compile. This is no flag, as releases before 0.27 would reject it.
        config.kernel_config.enable_jit_warmup = False

    CpuPlatform.check_and_update_config = staticmethod(keep_gpu_defaults)
    CpuPlatform.ray_device_key = "NPU"  # Ray places workers by accelerator, and takes a count of these on trust
    CpuPlatform.get_attn_backend_cls = staticmethod(lambda *args, **kwargs: f"{WORKER}.Attention")
