"""The stored files, the command line, and a server. Nothing here knows how markertrace is laid out."""

import contextlib
import io
import json
import re
import runpy
import shutil
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest

STORED = Path(__file__).with_name("4df48d5")
BUNDLES = STORED / "bundles"
#: Sentences for people, and the identity of the code. A later release may change their values.
MAY_CHANGE = {"message", "notes", "detail", "why", "analyzer_sha256"}


def markertrace(*arguments, exit_code=0):
    """Runs the command in this process, checks its exit code, and gives its output, or else its error."""
    output, errors = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["markertrace", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_module("markertrace", run_name="__main__")
    printed, complained = output.buffer.getvalue().decode(), errors.buffer.getvalue().decode()
    assert end.value.code == exit_code, printed + complained
    return printed or complained


def read_json(path):
    return json.loads(Path(path).read_bytes())


def copy_bundle(name):
    return Path(shutil.copytree(BUNDLES / name, name))


def differences(stored, now, path=""):
    """Where a document of today departs from a stored one. A new key is no difference."""
    if isinstance(stored, dict) and isinstance(now, dict):
        missing = [f"{path}/{key} is gone" for key in stored if key not in now]
        compared = [key for key in stored if key in now and key not in MAY_CHANGE]
        return missing + [each for key in compared for each in differences(stored[key], now[key], f"{path}/{key}")]
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return [each for at, item in enumerate(stored) for each in differences(item, now[at], f"{path}/{at}")]
    return [] if stored == now else [f"{path} was {stored!r}, and is {now!r}"]


def verdicts_in(outcome):
    """The closes of each request in a run.json."""
    return [
        [(close["index"], close["verdict"]) for choice in request["judged"] for close in choice["closes"]]
        for request in outcome["requests"]
    ]


def fill_in(path, replacements):
    """In one pass, so that a new value is never taken for an old one."""
    pattern = "|".join(map(re.escape, replacements))
    text, count = re.subn(pattern, lambda found: replacements[found[0]], path.read_text())
    assert count, f"{path} has none of {list(replacements)}"
    path.write_text(text)


class Server(ThreadingHTTPServer):
    """Serves the model `tiny`. `answer` turns a request's body into the reply. It is down while `switch` is missing."""

    def __init__(self, answer, switch=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = answer
        self.switch = switch
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def is_up(self):
        return self.switch is None or self.switch.exists()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        pages = {"/health": b"", "/v1/models": b'{"data": [{"id": "tiny"}]}'}
        if self.server.is_up:
            self.reply(pages.get(self.path, b""), 200 if self.path in pages else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append(body)
        if self.server.is_up:
            self.reply(self.server.answer(body), 200)

    def reply(self, content, status):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@contextlib.contextmanager
def swap_servers():
    """Plays both sides of ./swap.toml. Yields the incumbent, the candidate, and the new address for each old one."""
    smoke_reply = (BUNDLES / "private/smokes/before.reply.txt").read_bytes()
    swap = tomllib.loads(Path("swap.toml").read_text())
    with (
        Server(lambda body: smoke_reply, Path("incumbent.up").absolute()) as incumbent,
        Server(lambda body: b"{}", Path("candidate.up").absolute()) as candidate,
    ):
        addresses = {swap["incumbent"]["endpoint"]: incumbent.url, swap["candidate"]["endpoint"]: candidate.url}
        fill_in(Path("swap.toml"), addresses)
        yield incumbent, candidate, addresses


@contextlib.contextmanager
def failed_swaps_site():
    """The site of the bundle `failed`, with the file that its incumbent.start lacked. Yields the incumbent."""
    shutil.copyfile(BUNDLES / "failed/swap.toml", "swap.toml")
    Path("unit").touch()
    with swap_servers() as (incumbent, _, _):
        yield incumbent
