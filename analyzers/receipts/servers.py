"""What a receipt says about the servers behind it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from markertrace.analyzers.verdicts.model import ServerStart
from markertrace.format.header import CPU, MARKERS_ONLY, ROCM, WAIVED, Header

MAX_BUILDS_NAMED = 4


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
        "model": header and header.model,
        "tokens": header and header.tokens,
        "revision": header and header.revision,
        "runner": header and header.runner,
        "torch": header and header.build.torch,
        "triton": header and header.build.triton,
        "device": header and header.device.get("name"),
        "sources": header and header.build.sources,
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
    if any(header.tokens == MARKERS_ONLY for header in headers):
        notes.append(
            "A log of markers only was checked by its lengths and by the place of each marker, stop and role token. "
            "The prompt's digest and the text's tokens could not be checked, and it has no logits or top tokens."
        )
    return notes


def pooled_builds(starts: Sequence[ServerStart], engines: Collection[str | None]) -> list[str]:
    """A note, if the requests of these engines were served by different code or different models."""
    builds: dict[object, Header] = {}
    for start in starts:
        if start.header and start.engine in engines:
            build = start.header.build
            builds[build.vllm, build.sources_sha256, *build.patches, str(start.header.model)] = start.header
    if len(builds) <= 1:
        return []
    named = "; ".join(map(_describe_build, list(builds.values())[:MAX_BUILDS_NAMED]))
    return [f"The summary pools {len(builds)} different builds or models: {named}. Rows name each request's engine."]


def _describe_build(header: Header) -> str:
    build = header.build
    model = f"{header.model!s:.80} on " if header.model else ""
    patches = f" with {', '.join(build.patches)}" if build.patches else ""
    return f"{model}vLLM {build.vllm}{patches}, sources {build.sources_sha256[:8]}"
