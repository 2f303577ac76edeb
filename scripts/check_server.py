"""Serve the demo's model untraced and then traced, and check that tracing is exact and changes no token.

Both servers run with vLLM's own check for a hidden wait on the device, which ends the engine. So does a late compile in
the traced one. The untraced one only warns of that: vLLM does not warm its budget's kernels, as the marker gate does.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from markertrace.analyzers.analysis import analyze
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import indented_json, require_new, write_new
from markertrace.format.header import CPU, CUDA
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer, LocalServer

Body = dict[str, Any]

DRAFTS = 3
TRACE_WAIT_S = 30
STRICT_ENVIRONMENT = {"VLLM_GPU_SYNC_CHECK": "error"}
#: The GPU's attention kernels take no float32, and the runner's GPU need not be empty.
GPU_FLAGS = ("--dtype", "bfloat16", "--gpu-memory-utilization", "0.2")

#: Greedy, the model writes <think>, 26 letters and </think>. So for each budget the close is known: index and verdict.
GREEDY_CLOSES = {0: (1, "forced"), 5: (6, "forced"), 40: (27, "sampled"), None: (27, "sampled")}
GREEDY = [{"thinking_token_budget": budget, "temperature": 0} for budget in GREEDY_CLOSES]
SEEDED = [
    {"thinking_token_budget": 3, "temperature": 0.6, "top_p": 0.95, "seed": 1},
    {"thinking_token_budget": 4, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "seed": 2},
]
#: Sent all at once, so their tokens may differ from run to run.
UNSEEDED = [{"thinking_token_budget": budget, "temperature": 0.6, "top_p": 0.95} for budget in range(8)]


def _serve_and_ask(device: str, folder: Path, traced: bool) -> list[Body]:
    """The responses to GREEDY, SEEDED and UNSEEDED, in that order."""
    name = "traced" if traced else "untraced"
    on_late_compile = ("--jit-monitor-mode", "error" if traced else "warn")
    kind, flags = (CpuServer, on_late_compile) if device == CPU else (LocalServer, on_late_compile + GPU_FLAGS)
    server = kind(folder / "model", folder / f"{name}.log", drafts=DRAFTS, traced=traced, flags=flags)
    server.env = STRICT_ENVIRONMENT
    print(f"Starting the {name} server.", flush=True)
    with server, httpx.Client(base_url=server.url, trust_env=False, timeout=600) as client:

        def ask(settings: Body) -> Body:
            messages = [{"role": "user", "content": "hi"}]
            body = {"model": server.name, "messages": messages, "max_tokens": 30, "return_token_ids": True}
            try:
                return client.post("/v1/chat/completions", json=body | settings).raise_for_status().json()
            except httpx.HTTPError:
                raise Refused(f"The {name} server failed on {json.dumps(settings)}. Its log is {server.log}.") from None

        responses = [ask(settings) for settings in GREEDY + SEEDED]
        with ThreadPoolExecutor(len(UNSEEDED)) as pool:
            responses += pool.map(ask, UNSEEDED)
        write_new(folder / f"{name}.jsonl", [json.dumps(response).encode() + b"\n" for response in responses])
        if traced:
            _wait_for_the_trace(folder)
    return responses


def _wait_for_the_trace(folder: Path) -> None:
    """A request's last records are written a moment after its response."""
    deadline = time.monotonic() + TRACE_WAIT_S
    while _receipt(folder)["status"] != "reconciled" and time.monotonic() < deadline:
        time.sleep(0.5)


def _receipt(folder: Path) -> Body:
    return analyze(logs=folder / "traced.log", responses=folder / "traced.jsonl").document()


def problems(device: str, untraced: list[Body], traced: list[Body], receipt: Body) -> Iterator[str]:
    for settings, plain, observed in zip(GREEDY + SEEDED, untraced, traced, strict=False):
        if plain["choices"][0]["token_ids"] != observed["choices"][0]["token_ids"]:
            yield f"Tracing changed the tokens for {json.dumps(settings)}."
    if receipt["status"] != "reconciled":
        yield f"The trace is {receipt['status']}, and not reconciled. See receipt.json."
    if (ran_on := [server["selftest_device"] for server in receipt["servers"]]) != [device]:
        yield f"The gates ran on {ran_on}, and not on {device}."
    for (budget, expected), entry in zip(GREEDY_CLOSES.items(), receipt["requests"], strict=False):
        closes = [(close["index"], close["verdict"]) for close in entry["closes"]]
        if closes != [expected]:
            yield f"With a budget of {budget}, the closes are {closes} and should be {[expected]}."


def _check(device: str, folder: Path) -> None:
    require_new(folder)
    write_model(folder / "model")
    untraced = _serve_and_ask(device, folder, traced=False)
    traced = _serve_and_ask(device, folder, traced=True)
    receipt = _receipt(folder)
    write_new(folder / "receipt.json", indented_json(receipt))
    if found := list(problems(device, untraced, traced, receipt)):
        raise Refused(" ".join(found))
    place = "the CPU interpreter, not CUDA, where vLLM's two checks find nothing" if device == CPU else "CUDA"
    print(f"Passed on {place}: {len(traced)} requests reconciled, and tracing changed no token.")


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.check_server", description=__doc__)
    parser.add_argument("--device", choices=(CUDA, CPU), default=CUDA, help="cpu checks this script itself")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new folder for logs and the receipt")
    options = parser.parse_args()
    try:
        _check(options.device, options.out)
    except MarkertraceError as error:
        print(f"markertrace: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
