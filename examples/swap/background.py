"""Starts and stops a server as a plain Linux process, for a swap file. Each action is safe to repeat.

python3 background.py start NAME COMMAND...    writes NAME.pid, and appends to NAME.log
python3 background.py stop NAME
python3 background.py show NAME                prints its command, or fails if it is not running
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

GRACE_S = 30


def started_at(pid: int) -> str | None:
    """A process id is reused. Together with its start time, it is not."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


def running(name: str) -> tuple[int, list[str]] | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        pid, began, command = json.loads(Path(f"{name}.pid").read_text())
        if began and started_at(pid) == began:
            return pid, command
    return None


def start(name: str, command: list[str]) -> None:
    if running(name):
        return
    with open(f"{name}.log", "ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    Path(f"{name}.pid").write_text(json.dumps([process.pid, started_at(process.pid), command]))


def stop(name: str) -> None:
    if not (found := running(name)):
        return
    os.kill(found[0], signal.SIGTERM)
    deadline = time.monotonic() + GRACE_S
    while running(name) and time.monotonic() < deadline:
        time.sleep(0.1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(found[0], signal.SIGKILL)  # workers that outlived it would keep the GPU


def show(name: str) -> None:
    if not (found := running(name)):
        sys.exit(f"{name} is not running")
    print(json.dumps(found[1]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start", name, *command] if command:
            start(name, command)
        case ["stop", name]:
            stop(name)
        case ["show", name]:
            show(name)
        case _:
            sys.exit(__doc__)
