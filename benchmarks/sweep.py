"""`markertrace run` on a sweep of 5,000 requests, against one of 500.

python -m benchmarks.sweep [file] [router] [command]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import children_seconds, machine, show
from markertrace.format import records
from tests.plans.standin import DEMO, StandIn, recorded

SMALL = int(os.environ.get("REQUESTS", 500))
LARGE = 10 * SMALL
TARGET = 12
BUDGETS = [5, 40]
#: The hunted finding never comes, so every request is also reconciled while the sweep runs.
PLAN = """
name = "benchmark"
question = "Forced or sampled?"

[constants]
max_tokens = 64

[sweep]
thinking_token_budget = {budgets}
seeds = {seeds}
until = "repeated_close"

[gates]
selftest = "any"

[limits]
requests = {requests}
request_s = 30
window_s = 3600

[[cases]]
name = "think"
prompt = "Think."
"""


class Times(NamedTuple):
    wall_s: float
    processor_s: float


class Replayer:
    """Answers at once with one of the demo's replies, and logs its trace under a new id and serial."""

    def __init__(self, server, keeps_ids):
        self._server, self._keeps_ids = server, keeps_ids
        self._serial = 0
        self._exchanges = {}
        for budget in BUDGETS:
            response = json.loads(next(DEMO.glob(f"responses/*-budget-{budget}.json")).read_bytes())
            self._exchanges[budget] = response, recorded(response["id"])

    def __call__(self, handler, body):
        self._serial += 1
        name = handler.headers["X-Request-Id"] if self._keeps_ids else f"{self._serial:016x}"
        response_id = f"chatcmpl-{name}"
        response, trace = self._exchanges[body["thinking_token_budget"]]
        renamed = (record._replace(request=response_id, serial=self._serial) for record in trace)
        self._server.append(b"".join(map(records.Record.line, renamed)))
        handler.reply(response | {"id": response_id})


def run_sweep(layout, requests, folder):
    """From the command's start to its sealed bundle."""
    plan = PLAN.format(budgets=BUDGETS, seeds=requests // len(BUDGETS), requests=requests)
    (folder / "plan.toml").write_text(plan)
    server = StandIn(folder, "server")
    server.behave = Replayer(server, keeps_ids=layout != "router")
    logs = ["--logs-command", f"cat {server.log}"] if layout == "command" else ["--logs", server.log]
    command = [sys.executable, "-m", "markertrace", "run", folder / "plan.toml", "--endpoint", server.url, *logs]
    began, used = time.monotonic(), children_seconds()
    done = subprocess.run([*command, "--out", folder / "out"], capture_output=True, text=True)
    times = Times(time.monotonic() - began, children_seconds() - used)
    server.close()
    assert done.returncode == 0, done.stdout + done.stderr
    require_right_verdicts(folder / "out", requests)
    return times


def require_right_verdicts(bundle, requests):
    answer = json.loads((bundle / "run.json").read_bytes())["answer"]
    assert answer == f"{requests // 2} forced, {requests // 2} sampled", answer


def times_of(layout, requests):
    with tempfile.TemporaryDirectory() as scratch:
        return run_sweep(layout, requests, Path(scratch))


def measure(layout):
    start, small, large = (times_of(layout, requests) for requests in (len(BUDGETS), SMALL, LARGE))
    show(
        f"{layout}: {LARGE:,} requests over {SMALL:,}",
        large.wall_s / small.wall_s,
        TARGET,
        detail=f"{large.wall_s:.1f} s and {small.wall_s:.1f} s",
    )
    # The command's start is the same at both sizes, and could hide a cost that grows.
    show(
        f"{layout}: the same in processor time, less its start",
        (large.processor_s - start.processor_s) / (small.processor_s - start.processor_s),
        detail=f"{large.processor_s:.1f} s and {small.processor_s:.1f} s, of which {start.processor_s:.1f} s to start",
    )


if __name__ == "__main__":
    layouts = ["file", "router", "command"]
    if not set(sys.argv[1:]) <= set(layouts):
        sys.exit(__doc__)
    print(machine())
    for wanted in sys.argv[1:] or layouts:
        measure(wanted)
