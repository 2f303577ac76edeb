"""Runs a function that starts Ray in a network of its own.

Ray listens on every interface, and asks cloud metadata addresses where it is unless it finds a cluster's settings.
"""

import fcntl
import importlib
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import ROOT

PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net"]
_SET_FLAGS, _UP = 0x8914, 1


def run_with_ray(function, *arguments, **env):
    """`function` is "module:name". Returns what the driver printed."""
    if not shutil.which("unshare") or subprocess.run([*PRIVATE_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:  # short: Ray puts sockets in it
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DEDUP_LOGS": "1",
            "RAY_worker_niceness": "0",
        }
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONPATH": str(ROOT)}
        env.setdefault("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache" / "vllm")))
        command = [*PRIVATE_NETWORK, sys.executable, "-m", "tests.ray_cluster", function, *map(str, arguments)]
        result = subprocess.run(
            command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=900
        )
    assert result.returncode == 0, result.stdout.decode()[-4000:]
    return result.stdout


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    module, name = sys.argv[1].split(":")
    getattr(importlib.import_module(module), name)(*map(Path, sys.argv[2:]))
