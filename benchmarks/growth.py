"""The time for ten times the input, in five cases that invite quadratic work.

python -m benchmarks.growth
"""

import json
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.figures import machine, show
from markertrace.analyzers.analysis import analyze
from markertrace.bundles import layout, replay, seal
from markertrace.bundles.manifest import Analysis
from markertrace.bundles.verify import verify
from markertrace.publishing.publish import publish
from tests.traces import Evidence, compact, traced

TARGET = 12
TIMES = 5


def words(chance, count):
    return " ".join(chance.choices("rap", k=count))


def without_ids(folder, count, shared_tokens):
    """Responses to one prompt, which only their tokens tie to their traces."""
    chance = random.Random(0)
    opening = words(chance, shared_tokens)
    lines, responses = [], []
    for serial in range(1, count + 1):
        evidence = traced(f"{opening} {words(chance, 100)} X a $", budget=None, id=f"chatcmpl-{serial}", serial=serial)
        lines += [line for line in evidence.lines if serial == 1 or b" - " not in line]
        responses += [response | {"id": None} for response in evidence.responses]
    return analysis_of(*Evidence(lines, responses).write(folder))


def turns_that_run_on(folder, tokens):
    turn = "S O r r X a T a t E "
    return analysis_of(*traced("r X " + turn * (tokens // 10) + "$", budget=None).write(folder))


def one_stream(folder, tokens):
    evidence = traced("r " * tokens + "X a $", budget=None)
    log, _ = evidence.write(folder)
    response = evidence.responses[0]
    chunk = {"id": response["id"], "object": "chat.completion.chunk"}
    parts = [{"delta": {"reasoning": "word "}, "token_ids": [each]} for each in response["choices"][0]["token_ids"]]
    parts[-1]["finish_reason"] = "stop"
    events = [chunk | {"choices": [{"index": 0} | part]} for part in parts]
    events[0]["prompt_token_ids"] = response["prompt_token_ids"]
    stream = folder / "response.sse"
    stream.write_bytes(b"".join(b"data: %s\n\n" % compact(event) for event in events) + b"data: [DONE]\n\n")
    return analysis_of(log, stream)


def analysis_of(log, responses):
    def work():
        assert analyze(logs=log, responses=responses).status == "reconciled"

    return work


def publishing(folder, tokens):
    evidence = traced("r " * tokens + "X a $", budget=None, max_tokens=2 * tokens)
    response = evidence.responses[0]
    response["choices"][0]["message"]["reasoning"] = "word " * tokens
    journal = {"event": "replied", "response_id": response["id"], "choices": 1}
    contents = {
        layout.TRACE_LOG: evidence.log,
        layout.JOURNAL: compact(journal) + b"\n",
        "responses/001.json": json.dumps(response).encode(),
    }
    bundle = folder / "bundle"
    analysis = Analysis(layout.RECEIPT, "stop-aware/1", "stop-aware/1", [layout.TRACE_LOG], [], [*contents][2:], [])
    for name in (*contents, layout.RECEIPT):
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / name).write_bytes(contents.get(name) or replay.receipt_of(bundle, analysis))
    seal.seal(bundle, {name: layout.role_of(name) for name in (*contents, layout.RECEIPT)}, [], [analysis])
    assert replay.sealed_verdicts(verify(bundle), analysis).status == "reconciled"

    def work():
        publish(verify(bundle), folder / "public")
        shutil.rmtree(folder / "public")

    return work


CASES = [
    ("responses with no id and the same first 40 tokens", 32, lambda folder, size: without_ids(folder, size, 40)),
    ("responses with no id and different openings", 400, lambda folder, size: without_ids(folder, size, 0)),
    ("tokens of turns with tool calls that run on", 4_000, turns_that_run_on),
    ("tokens in one stream", 30_000, one_stream),
    ("tokens of one request, published", 100_000, publishing),
]


def seconds(work):
    before = time.perf_counter()
    work()
    return time.perf_counter() - before


def median_seconds(prepare, sizes):
    """In this process, so that Python's start does not flatter the ratio. The sizes take turns, and share any noise."""
    with tempfile.TemporaryDirectory() as scratch:
        works = [prepare(Path(tempfile.mkdtemp(dir=scratch)), size) for size in sizes]
        rounds = [[seconds(work) for work in works] for _ in range(TIMES)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


if __name__ == "__main__":
    print(machine())
    for name, size, prepare in CASES:
        small, large = median_seconds(prepare, (size, 10 * size))
        show(f"{10 * size:,} {name}", large / small, TARGET, detail=f"{large:.3f} s, {small:.3f} s")
