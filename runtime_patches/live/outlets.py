"""Chooses where a process's live verdicts go, besides the outputs themselves."""

from __future__ import annotations

import sys
from typing import Any

from markertrace.runtime_patches.builds.files import installed_reader
from markertrace.runtime_patches.builds.releases import APPLICATION
from markertrace.runtime_patches.live import http
from markertrace.runtime_patches.live.listener import LiveListener
from markertrace.runtime_patches.live.metrics import MetricsListener
from markertrace.runtime_patches.live.switch import LiveMode


def listeners_for(config: Any, mode: LiveMode) -> list[LiveListener]:
    """Called once for each engine client, with its VllmConfig, before a server builds its application."""
    listeners: list[LiveListener] = [MetricsListener(config.model_config.served_model_name)]
    if mode is LiveMode.OUTPUTS and _hook_the_application():
        listeners.append(http.FieldListener())
    return listeners


def _hook_the_application() -> bool:
    """False for an offline engine. A server has imported these modules before it makes its engine client."""
    if installed_reader()(APPLICATION) is None:
        name, hook = "vllm.entrypoints.serve", http.add_middleware_with_the_first_routes
    else:
        name, hook = "vllm.entrypoints.launchers.app", http.add_middleware_to
    if name in sys.modules:
        hook(sys.modules[name])
    return name in sys.modules
