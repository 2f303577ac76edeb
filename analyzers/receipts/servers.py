"""What a receipt says about the servers behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.format.header import CPU, ROCM, WAIVED


def describe_server(start: ServerStart) -> dict[str, Any]:
    header = start.header
    return {
        "engine": start.engine,
        "format": start.format,
        "ranks": list(start.ranks),
        "selftest_device": start.selftest_device,
        "gates": header and header.selftest.gates,
        "vllm": header and header.build.vllm,
        "patches": header and header.build.patches,
        "unlisted": header and header.build.unlisted,
        "overlay": header and header.build.overlay,
        "topology": header and header.topology,
        "detail": header and header.detail,
        "markers": start.markers and start.markers.to_json(),
    }


def caveats(starts: Sequence[ServerStart]) -> list[str]:
    """What a reader must know before quoting the verdicts."""
    devices = {start.selftest_device for start in starts}
    headers = [header for start in starts for header in start.headers.values()]
    notes = []
    if CPU in devices:
        notes.append("The selftest ran on a CPU, in Triton's interpreter. This is not a CUDA run.")
    if ROCM in devices:
        notes.append("The selftest ran on ROCm, where markertrace is untested. This is not a CUDA run.")
    if any(header.selftest.gates["sampling"] == WAIVED for header in headers):
        notes.append("The sampling gate was waived.")
    if any(header.build.unlisted for header in headers):
        notes.append("This vLLM is an unlisted build, traced because its marker gate passed.")
    return notes
