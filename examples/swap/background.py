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
from collections.abc import Callable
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


def group_of(leader: int) -> list[int]:
    """The live processes of its group, which outlive it if it crashes."""
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _, group, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z" and int(group) == leader:
                members.append(int(path.parent.name))
    return members


def wait_while(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + GRACE_S
    while condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return not condition()


def start(name: str, command: list[str]) -> None:
    if running(name):
        return
    stop(name)  # whatever a crash left behind
    with open(f"{name}.log", "ab") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    Path(f"{name}.pid").write_text(json.dumps([process.pid, started_at(process.pid), command]))


def stop(name: str) -> None:
    try:
        pid, began, _ = json.loads(Path(f"{name}.pid").read_text())
    except (FileNotFoundError, ValueError):
        return
    # An id is not reused while its group has members, so with another start time there is nothing of ours left.
    if started_at(pid) in (None, began):
        with contextlib.suppress(ProcessLookupError):
            if running(name):
                os.kill(pid, signal.SIGTERM)
                wait_while(lambda: running(name))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # workers that outlived it would keep the GPU
        if not wait_while(lambda: group_of(pid)):
            sys.exit(f"{name} still has the processes {group_of(pid)}")
    Path(f"{name}.pid").unlink(missing_ok=True)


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
