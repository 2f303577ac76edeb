"""`markertrace serve`."""

from __future__ import annotations

import os
import sys
from importlib.metadata import entry_points

import typer

from markertrace.errors import MarkertraceError, Refused


def serve(context: typer.Context) -> None:
    """Run `vllm serve` with tracing on: markertrace serve MODEL [vllm serve flags]."""
    from markertrace.rehearsal.server import require_vllm
    from markertrace.runtime_patches import plugin
    from markertrace.runtime_patches.live.switch import live_mode
    from markertrace.runtime_patches.tracer.settings import TracerSettings

    require_vllm()
    if not context.args:
        raise MarkertraceError("Name a model: markertrace serve MODEL [vllm serve flags]")
    TracerSettings.read(os.environ)
    live_mode(os.environ)
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "markertrace" not in allowed.split(","):
        raise Refused(f"VLLM_PLUGINS={allowed} keeps vLLM from loading the tracer. Add markertrace to that list.")
    if not entry_points(group="vllm.general_plugins", name="markertrace"):
        raise Refused("vLLM cannot find the tracer's entry point. Install markertrace where vLLM is: pip install .")
    os.environ["MARKERTRACE"] = "1"

    from vllm.entrypoints.cli.main import main
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if not plugin.is_registered():
        raise Refused("vLLM failed to load the tracer, and would serve untraced. Its log above says why.")
    sys.argv = ["vllm", "serve", *context.args]
    main()


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)
