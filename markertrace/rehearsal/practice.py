"""The server of `markertrace demo --serve`, which people send their own requests to."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import socket
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.rehearsal.model import Chain, alphabet
from markertrace.rehearsal.second_thoughts import SecondThoughts
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.tracer.settings import TracerSettings

#: The one prompt on which the model sometimes closes twice.
DOUBTFUL_PROMPT = "Are you sure about that?"
_FLAGS = (
    *("--max-model-len", "4096"),  # /v1/messages takes no budget below 1,024
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),  # it calls none, but clients may offer some
    "--enable-scale-out",  # for /inference/v1/generate
)


def practice_chain() -> Chain:
    """The alphabet. On DOUBTFUL_PROMPT it may go from the end of its answer back to the end of its reasoning."""
    thoughts = SecondThoughts(cue=DOUBTFUL_PROMPT, after="H", as_if="z")
    return dataclasses.replace(alphabet(), second_thoughts=thoughts)


def practice_server(folder: Path, port: int) -> CpuServer:
    """Not yet started, and with the caller's own MARKERTRACE_* settings. Raises if those or the port cannot be used."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("MARKERTRACE_")}
    settings.pop("MARKERTRACE_REHEARSAL", None)
    TracerSettings.read(settings)
    _require_free(port)
    return CpuServer(folder / "model", folder / "server.log", ranks=2, drafts=3, flags=_FLAGS, env=settings, port=port)


def _require_free(port: int) -> None:
    """Another server on that port would answer the health check in place of ours."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise MarkertraceError(f"Cannot listen on port {port}: {cause}. Give another with --port.") from None


def instructions(server: CpuServer) -> str:
    """What to try, as commands for a shell."""
    question = {"role": "user", "content": "Think, then answer."}
    request = json.dumps({"model": server.name, "messages": [question], "thinking_token_budget": 5, "temperature": 0})
    logs = server.env.get("MARKERTRACE_DIR") or server.log
    return (
        f"Serving the model {server.name} at {server.url}/v1. Its log is {server.log}.\n\n"
        "In another terminal, send a request:\n\n"
        f"  curl {server.url}/v1/chat/completions -H 'Content-Type: application/json' -H 'X-Request-Id: first' \\\n"
        f"    -d {shlex.quote(request)}\n\n"
        "Then ask what happened to it:\n\n"
        f"  markertrace show chatcmpl-first --logs {_argument(logs)} --tokenizer {_argument(server.model)}\n\n"
        "The model thinks a to z, closes, and answers ABCDEFGH.\n"
        f'Ask it "{DOUBTFUL_PROMPT}" at temperature 1, and about one reply in four closes twice.\n'
        "Ctrl-C stops the server."
    )


def _argument(path: Path | str) -> str:
    """Absolute, as the other terminal may be in another folder."""
    return shlex.quote(os.path.abspath(path))
