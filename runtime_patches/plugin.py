"""The `vllm.general_plugins` entry. Without MARKERTRACE=1 or MARKERTRACE_LIVE, it imports nothing and hooks nothing.

vLLM only logs a plugin that fails to load, and serves on. So all that can fail waits for `init_device`, where an
error stops the server with no weights loaded.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register() -> None:
    switch = os.environ.get("MARKERTRACE", "")
    if switch not in ("", "0", "1"):
        print(f"markertrace: MARKERTRACE is {switch!r}, so tracing is off. Set it to 1.", file=sys.stderr)
    live_switch = os.environ.get("MARKERTRACE_LIVE", "")  # a wrong value is refused with the other settings
    is_live = live_switch not in ("", "0") and switch != "0"
    if not (switch == "1" or is_live) or is_registered():
        return
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    stock = WorkerWrapperBase.init_device

    @functools.wraps(stock)
    def init_device(wrapper: Any) -> None:
        stock(wrapper)
        from markertrace.runtime_patches.startup import start

        start(wrapper.worker)

    init_device.traced = True  # type: ignore[attr-defined]
    WorkerWrapperBase.init_device = init_device
    os.environ[_RAY_PREFIXES] = ",".join(filter(None, (os.environ.get(_RAY_PREFIXES), "MARKERTRACE")))

    if switch == "1":
        from markertrace.runtime_patches.frontend import hooks, recorder

        hooks.subscribe("the server's record", recorder.recorder_for)
    if is_live:
        from markertrace.runtime_patches.live import start as live

        live.register()


def is_registered() -> bool:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    return hasattr(WorkerWrapperBase.init_device, "traced")
