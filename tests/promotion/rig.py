"""A real nginx that wants a key, in front of two servers, and the switch file that moves it between them."""

import contextlib
import json
import os
import shutil
import subprocess
import time

import httpx
import pytest

from markertrace.rehearsal.server import free_port
from tests.qualify.rig import IMAGE, REVISION

KEY = "router-key-0123456789"
FEW = {"requests = 10,": "requests = 1,", "requests = 40": "requests = 8", "calls = 20": "calls = 2"}
OLD_IMAGE = "sha256:" + "0" * 64
NGINX = """
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_buffer_size 1m;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port};
        if ($http_authorization != "Bearer {key}") {{ return 401; }}
        location / {{ proxy_buffering off; include live.conf; }}
    }}
}}
"""
RELOAD = ["nginx", "-p", ".", "-e", "error.log", "-c", "nginx.conf", "-s", "reload"]
TO_NEW, TO_OLD = ["cp", "new.conf", "live.conf"], ["cp", "old.conf", "live.conf"]


def write_switch(folder, router, **changes):
    """A change to None drops the key."""
    keys = {
        "image": f"registry.example/vllm@{IMAGE}",
        "revision": REVISION,
        "router": router,
        "switch": [TO_NEW, RELOAD],
        "rollback": [TO_OLD, RELOAD],
        "identity": ["cat", "live.conf"],
        "vouch_no_overlay": True,
        "ready_s": 2,
    }
    path = folder / "switch.toml"
    path.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in (keys | changes).items() if v is not None))
    return path


@contextlib.contextmanager
def nginx(folder, old_url, new_url, key=KEY):
    """Yields its address. It starts out sending to the old server."""
    if not shutil.which("nginx"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("nginx is not on PATH")
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, key=key))
    (folder / "old.conf").write_text(f"proxy_pass {old_url}; # {OLD_IMAGE} 1234abc\n")
    (folder / "new.conf").write_text(f"proxy_pass {new_url}; # {IMAGE} {REVISION}\n")
    shutil.copy(folder / "old.conf", folder / "live.conf")
    with subprocess.Popen(RELOAD[:-2], cwd=folder) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while not _answers(url):
                assert process.poll() is None, (folder / "error.log").read_text()
                time.sleep(0.02)
            yield url
        finally:
            process.terminate()


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 401


def fingerprint_at(url, key=KEY):
    """Which server a client reaches."""
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    headers = {"Authorization": f"Bearer {key}"}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, trust_env=False, timeout=60)
    return reply.json()["system_fingerprint"]
