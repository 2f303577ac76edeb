"""`markertrace serve`."""

from __future__ import annotations

import os
import sys
from importlib.metadata import entry_points
from typing import Any, ClassVar

import typer

from markertrace.cli.help import Command
from markertrace.errors import MarkertraceError, Refused

_SETTINGS = [
    ("MARKERTRACE_DIR=DIR", "Write the trace to files there, and not to standard output."),
    ("MARKERTRACE_MAX_BYTES=2G", "Cap the files of each rank and of each API server. The oldest go first."),
    ("MARKERTRACE_MAX_AGE=24h", "Remove trace files that are older than this."),
    ("MARKERTRACE_TOKENS=markers", "Keep no text in the trace. By default its token ids spell every output."),
    ("MARKERTRACE_LIVE=1", "Give verdicts in responses that ask, and on /metrics. `metrics` gives only the latter."),
    ("MARKERTRACE_DETAIL=steps", "Trace every step's rows. It is for probes, and not for production."),
    ("MARKERTRACE_WAIVE=sampling", "Skip the selftest's sampling gate. Every receipt then says so."),
    ("MARKERTRACE_LAUNCHES=plain", "Launch the tracer's kernels in Triton's ordinary, slower way."),
    ("MARKERTRACE_RING=mapped", "Have the device write straight into pinned memory, with no copy."),
]


class _ServeCommand(Command):
    more_sections: ClassVar = {"Settings": _SETTINGS}

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["MODEL", "[VLLM_FLAGS]"]


def serve(context: typer.Context) -> None:
    """Run `vllm serve` with tracing on.

    Give the model and any of vLLM's own flags, which `vllm serve --help` lists. markertrace's settings are these
    environment variables. Set them on every node.

    Example:
      markertrace serve Qwen/Qwen3-8B --reasoning-parser qwen3 > server.log 2>&1
    """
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
    app.command(cls=_ServeCommand, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)
