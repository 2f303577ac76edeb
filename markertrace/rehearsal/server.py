"""Starts and stops a real vLLM server on this machine: on its CPU, or on a GPU."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx

from markertrace.errors import MarkertraceError, Refused
from markertrace.rehearsal.model import CLOSE, OPEN
from markertrace.selftests import interpreter

_LOCAL_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}
ENVIRONMENT = {
    **_LOCAL_ENVIRONMENT,
    **interpreter.ENVIRONMENT,
    "MARKERTRACE_REHEARSAL": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # The interpreter makes and frees arrays so fast that handing their pages back costs a third of its time.
    "MALLOC_TOP_PAD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    # The interpreter runs a vocabulary-wide kernel far slower than any GPU step.
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1200",
}
STOP_GRACE_S = 20


def require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise MarkertraceError("vLLM is not installed. In the checkout, run: uv pip install '.[vllm]'")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass
class LocalServer:
    """A small server on whatever device vLLM picks, as a context manager.

    `command()` and `environment()` are there for callers who start the process themselves.
    """

    model: Path | str
    log: Path
    ranks: int = 1  # TP and DCP both
    drafts: int = 0
    v1_runner: bool = False
    traced: bool = True
    name: str = "tiny"
    flags: Sequence[str] = ()  # later flags win
    env: Mapping[str, str] = field(default_factory=dict)
    python: Path | str = sys.executable
    port: int = field(default_factory=free_port)
    start_timeout_s: float = 600
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def command(self) -> list[str]:
        options: dict[str, object] = {
            "--served-model-name": self.name,
            "--host": "127.0.0.1",
            "--port": self.port,
            "--max-model-len": 512,
            "--max-num-seqs": 8,
            "--kv-cache-memory-bytes": 128 << 20,
            "--tensor-parallel-size": self.ranks,
            "--decode-context-parallel-size": self.ranks,
            "--reasoning-parser": "qwen3",
            "--reasoning-config": {"reasoning_start_str": OPEN, "reasoning_end_str": CLOSE},
        }
        if self.drafts:
            options["--speculative-config"] = {"method": "mtp", "num_speculative_tokens": self.drafts}
        words = [json.dumps(w) if isinstance(w, dict) else str(w) for pair in options.items() for w in pair]
        module = "markertrace" if self.traced else "vllm.entrypoints.cli.main"
        return [str(self.python), "-m", module, "serve", str(self.model), *self._device_flags(), *words, *self.flags]

    def environment(self) -> dict[str, str]:
        """The caller's own tracer settings are left out: they could send the trace somewhere else than `log`."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MARKERTRACE")}
        inherited.pop("VLLM_API_KEY", None)
        runner = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if self.v1_runner else {}
        return inherited | self._device_environment() | runner | dict(self.env)

    def _device_flags(self) -> list[str]:
        return []

    def _device_environment(self) -> dict[str, str]:
        return _LOCAL_ENVIRONMENT

    def start(self, waiting: Callable[[], None] = lambda: None) -> None:
        """Return once the server answers. `waiting` is called a few times a second until then."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            self._wait_until_ready(self.process, waiting)
        except BaseException:
            self.stop()
            raise

    def _wait_until_ready(self, process: subprocess.Popen[bytes], waiting: Callable[[], None]) -> None:
        deadline = time.monotonic() + self.start_timeout_s
        with httpx.Client(trust_env=False, timeout=2) as client:
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(f"{self.url}/health").is_success:
                        return
                waiting()
                time.sleep(0.3)
        log = self.log.read_text(errors="replace")
        errors = re.findall(r"markertrace: (?!rank \d|Another rank)(.*)", log)
        errors += re.findall(r"(?m)(?:^|[)\]] |: )((?:[\w.]+Error|error): .*)", log)
        silent = "it ended" if process.poll() is not None else f"no answer in {self.start_timeout_s:g} s"
        cause = errors[0] if errors else silent
        raise Refused(f"vLLM did not start ({cause}). Its log is {self.log}.")

    def stop(self) -> None:
        """Let vLLM shut its workers down, so that they flush; then end whatever is left of its process group."""
        process, self.process = self.process, None
        if process is None:
            return
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_GRACE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class CpuServer(LocalServer):
    """vLLM's GPU model runner on the CPU, with its kernels in Triton's interpreter."""

    def _device_flags(self) -> list[str]:
        return [
            "--enforce-eager",
            *("--dtype", "float32"),
            *("--compilation-config", json.dumps({"custom_ops": ["none"]})),
        ]

    def _device_environment(self) -> dict[str, str]:
        return ENVIRONMENT
