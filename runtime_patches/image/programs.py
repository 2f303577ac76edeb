"""Runs crane and docker, and turns their failures into messages."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from markertrace.errors import MarkertraceError, Refused
from markertrace.text import shorten

_LOGIN = ("UNAUTHORIZED", "401 Unauthorized", "DENIED")


class ProgramFailed(MarkertraceError):
    """A program ran, and exited with an error."""


@dataclass(frozen=True)
class Program:
    name: str
    #: What to do if it is not installed.
    install: str
    flags: tuple[str, ...] = ()

    def run(self, *arguments: str) -> bytes:
        with self.stream(*arguments) as output:
            return output.read()

    @contextlib.contextmanager
    def stream(self, *arguments: str) -> Iterator[IO[bytes]]:
        """The program's output while it runs. The caller must read it to the end, or raise."""
        if shutil.which(self.name) is None:
            raise MarkertraceError(f"{self.name} is not on PATH. {self.install}")
        command = [self.name, *self.flags, *arguments]
        with tempfile.TemporaryFile() as errors:
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as process:
                assert process.stdout is not None
                try:
                    yield process.stdout
                except BaseException:
                    process.kill()
                    raise
            if process.returncode:
                errors.seek(0)
                raise self._failure(arguments[0], errors.read().decode(errors="replace"))

    def _failure(self, verb: str, said: str) -> MarkertraceError:
        last = said.strip().rpartition("\n")[2].removeprefix("Error: ")
        if "error verifying" in said:
            return Refused(f"The registry's copy is damaged: {shorten(last, 600)}. Push the image again.")
        if any(word in said for word in _LOGIN):
            way_out = "Check the name, and log in with `crane auth login REGISTRY` or `docker login REGISTRY`."
        elif "HTTP response to HTTPS client" in said:
            way_out = "For a registry without TLS, pass --insecure."
        else:
            way_out = "Check the image's name, and that its registry or engine is running."
        return ProgramFailed(f"`{self.name} {verb}` failed: {shorten(last, 600)}\n{way_out}")
