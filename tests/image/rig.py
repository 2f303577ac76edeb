"""A real registry on 127.0.0.1, and stand-in bases that hold a released wheel's Python files."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.patches import trees

SITE = f"usr/local/lib/python3.{sys.version_info.minor}/dist-packages"
ALL = ("marker-trace", "split-top-p", "eos-override")


def require(*tools):
    missing = [tool for tool in tools if shutil.which(tool) is None]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)} on PATH")


@contextlib.contextmanager
def serve_registry(folder, **settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    host = f"127.0.0.1:{address[1]}"
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}}}
    (folder / "config.yml").write_text(json.dumps(config | {"http": {"addr": host}} | settings))
    with open(folder / "access.log", "w") as log:
        process = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(address):
                break
            time.sleep(0.05)
        assert process.poll() is None, (folder / "access.log").read_text()
        yield host
    finally:
        process.terminate()
        process.wait()


@dataclass
class Rig:
    host: str
    folder: Path

    @property
    def env(self):
        """Nothing of the user's: no logins, no cache, and a copy of markertrace that is in no git checkout."""
        folder = self.folder
        return {
            "DOCKER_CONFIG": f"{folder}/logins",
            "XDG_CACHE_HOME": f"{folder}/cache",
            "PYTHONPATH": f"{folder}/code",
        }

    def markertrace(self, *arguments, env=None, exit=0):
        return trees.markertrace(*arguments, env=self.env | (env or {}), cwd=self.folder, exit=exit)

    def crane(self, *arguments, env=None):
        command = ["crane", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | self.env | (env or {}))
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def fresh(self, suffix=""):
        return self.folder / f"{time.monotonic_ns()}{suffix}"

    def tag(self):
        return f"{self.host}/team/vllm:{time.monotonic_ns()}"

    def build(self, base, *flags, patches=ALL, to=None, env=None):
        """Gives the receipt, and its file."""
        path = self.fresh(".json")
        result = [] if "--context" in flags else ["--to", to or self.tag()]
        self.markertrace(
            "image", "build", "--base", base, "--patch", *patches, *result, "--output", path, *flags, env=env
        )
        return json.loads(path.read_text()), path

    def refused(self, base, *flags, exit=1):
        return self.markertrace(
            "image", "build", "--base", base, "--patch", *ALL, "--to", self.tag(), *flags, exit=exit
        )

    def attest(self, image, receipt, *, exit=0, env=None):
        said = self.markertrace("image", "attest", image, "--receipt", receipt, "--json", exit=exit, env=env)
        return json.loads(said)

    def layer(self, files):
        """`files` maps a path to its bytes, to a folder to copy, or to the fields of a special entry."""
        path = self.fresh(".tar")
        with tarfile.open(path, "w") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                if isinstance(content, Path):
                    tar.add(content, name)
                elif isinstance(content, dict):
                    for field, value in content.items():
                        setattr(member, field, value)
                    tar.addfile(member)
                else:
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        return path

    def append(self, base, *layers):
        return self.crane("append", "--base", base, *(f"--new_layer={layer}" for layer in layers), "-t", self.tag())

    def image(self, *layers, platform="linux/amd64"):
        bare = self.crane("append", "--oci-empty-base", *(f"--new_layer={x}" for x in layers), "-t", self.tag())
        settings = ["--entrypoint=vllm,serve", "--env=PATH=/usr/bin", "--label=vendor=example"]
        return self.crane("mutate", bare, f"--set-platform={platform}", *settings, "-t", self.tag())

    def manifest(self, image):
        return json.loads(self.crane("manifest", image))

    def config(self, image):
        return json.loads(self.crane("config", image))

    def unpack(self, image):
        """By umoci, which applies the layers as an engine does."""
        layout, bundle = self.fresh(), self.fresh()
        self.crane("pull", "--format=oci", image, layout)
        index = json.loads((layout / "index.json").read_text())
        index["manifests"][0]["annotations"] = {"org.opencontainers.image.ref.name": "it"}
        (layout / "index.json").write_text(json.dumps(index))
        subprocess.run(["umoci", "raw", "unpack", "--rootless", "--image", f"{layout}:it", bundle], check=True)
        return bundle

    def save(self, image):
        path = self.fresh(".tar")
        self.crane("pull", image, path)
        return path

    @contextlib.contextmanager
    def blobs_fetched(self):
        log, fetched = self.folder / "access.log", set()
        start = log.stat().st_size
        yield fetched
        fetched.update(re.findall(r'"GET \S+/blobs/(sha256:\w+)', log.read_bytes()[start:].decode()))


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def codes(attestation):
    return [reason["code"] for reason in attestation["reasons"]]
