"""Chooses where a process's live verdicts go, besides the outputs themselves."""

from __future__ import annotations

from typing import Any

from markertrace.runtime_patches.live.listener import LiveListener
from markertrace.runtime_patches.live.switch import LiveMode


def listeners_for(config: Any, mode: LiveMode) -> list[LiveListener]:
    """Called once for each engine client, with its VllmConfig, before a server builds its application."""
    return []
