"""Records a golden run from the real server: python -m tests.golden.record NAME

A golden run is never recorded again or edited: it pins the format and the rules as they were released. Add a new one.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from markertrace.analyzers.analysis import analyze
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from tests.server.client import WITNESS, Client, ask_while_preempting, assert_vllm_agrees

RULE_SETS = ("exact/1", "stop-aware/1", "stop-aware/2")
#: The first two are from before the server wrote its own record.
RUNS = {
    "tp2": ([], {"MARKERTRACE_DETAIL": "steps"}),
    "sharded": (["--enable-batch-sharded-sampling"], {}),
    "served": ([], {}),
    "markers-only": ([], {"MARKERTRACE_TOKENS": "markers"}),
}
REQUESTS = [
    {"budget": 26},
    {"budget": 40, "stop": ["C"]},
    {"budget": 13, "max_tokens": 16},
    {"budget": None, "max_tokens": 30},
    {"budget": 0, "stream": True, "max_tokens": 4},
    {"budget": 4, "n": 2, "temperature": 0.6, "top_p": 0.95, "max_tokens": 7},
]


def outcomes(folder, rules):
    receipt = analyze(logs=[folder / "worker.log"], responses=[folder / "responses"], rules=rules)
    return [
        [e["status"], [[c["index"], c["verdict"]] for c in e["closes"]], [r["code"] for r in e["reasons"]]]
        for e in receipt.entries()
    ]


def record(name):
    (flags, settings), folder = RUNS[name], Path(__file__).with_name(name)
    (folder / "responses").mkdir(parents=True)
    env = {"VLLM_SERVER_DEV_MODE": "1", **settings}
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "tiny"))
        with CpuServer(model, Path(scratch, "log"), 2, 3, flags=[*WITNESS, *flags], env=env) as server:
            client = Client(server)
            replies = ask_while_preempting(client, [request | {"logprobs": True, "seed": 1} for request in REQUESTS])
            assert_vllm_agrees(client, replies)
        lines = re.findall(rb"MARKERTRACE(?:-API)?/1 .*\n", server.log.read_bytes())
        (folder / "worker.log").write_bytes(b"".join(lines))
    for number, reply in enumerate(replies, start=1):
        (folder / "responses" / f"{number}.{'sse' if reply.request.get('stream') else 'json'}").write_text(reply.text)
    (folder / "verdicts.json").write_text(json.dumps({rules: outcomes(folder, rules) for rules in RULE_SETS}) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
