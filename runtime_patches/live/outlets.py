"""Chooses where a process's live verdicts go, besides the outputs themselves."""

from __future__ import annotations

import sys
from typing import Any

from markertrace.runtime_patches.live import http
from markertrace.runtime_patches.live.listener import LiveListener
from markertrace.runtime_patches.live.metrics import MetricsListener
from markertrace.runtime_patches.live.switch import LiveMode

#: A server has imported this before it makes its engine client. An offline engine never does.
_APP_MODULE = "vllm.entrypoints.launchers.app"


def listeners_for(config: Any, mode: LiveMode) -> list[LiveListener]:
    """Called once for each engine client, with its VllmConfig, before a server builds its application."""
    listeners: list[LiveListener] = [MetricsListener(config.model_config.served_model_name)]
    if mode is LiveMode.OUTPUTS and _APP_MODULE in sys.modules:
        http.add_middleware_to(sys.modules[_APP_MODULE])
        listeners.append(http.FieldListener())
    return listeners
