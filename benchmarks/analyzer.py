"""The analyzer against plain tools on the same files.

python -m benchmarks.analyzer [fleet] [scaling] [skipping] [replay]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import machine, show
from markertrace.format import records
from tests.traces import Story, compact, header, traced

ROOT = Path(__file__).resolve().parent.parent
EVIDENCE = ROOT.parent / "shared" / "evidence" / "2026-10-26-marker-gpu-trace"
ANALYZE = [sys.executable, ROOT / "analyzers" / "analyze.py"]
HASH_AND_PARSE = """
import hashlib, sys, orjson
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        hashlib.file_digest(file, "sha256")
        file.seek(0)
        if path.endswith(".jsonl"):
            for line in file:
                orjson.loads(line)
        else:
            for line in file:
                fields = line.split(b" ", 7)
                if fields[4] != b"-":
                    orjson.loads(fields[7][:-10])
"""


def seconds(command, times=1):
    """The best wall time of some runs."""
    best = float("inf")
    for _ in range(times):
        before = time.perf_counter()
        result = subprocess.run(command, stdout=subprocess.DEVNULL)
        best = min(best, time.perf_counter() - before)
        assert result.returncode == 0, command
    return best


def peak_megabytes(command):
    """Of the process and its workers together, with shared pages counted once."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                family = [process.pid, *Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
                rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family)
                peak = max(peak, sum(int(text.split("Pss:")[1].split()[0]) for text in rollups))
            except (OSError, IndexError):  # it ended while being read
                pass
            time.sleep(0.1)
    assert peak and process.returncode == 0
    return peak * 1024 / 1e6


def write_fleet(folder, count, at_once=256):
    """Requests of 1,000 tokens on two ranks, a file a rank, with the pieces of concurrent requests interleaved."""
    folder.mkdir()
    chance, prompt = random.Random(0), [*range(1000, 1199), 100]
    request = {"prompt": 200, "digest": records.prompt_digest(records.pack_tokens(prompt)), "open": 199, "close": -1}
    request |= {"budget": 600, "max_tokens": 4096, "max_length": 131072, "stop": [9], "ignore_eos": False}
    request |= {"top_p": 0.95, "top_k": 0, "shaping": []}
    stores = [[240, 800 + row, row, 1, 101, 13.6875, 0.01234567, 5000, 600, 199, -1] for row in range(4)]
    outputs = []
    for _ in range(97):
        tokens = [chance.randrange(200, 150_000) for _ in range(1004)]
        tokens[600], tokens[999] = 101, 9
        bodies = [
            (
                "commit",
                {
                    "at": 200 + i,
                    "seen": "F99L" if i == 600 else f"{len(tokens[i : i + 100])}L",
                    "tokens": tokens[i : i + 100],
                },
            )
            for i in range(0, 1004, 100)
        ]
        bodies = [
            ("request", request),
            *bodies[:6],
            ("stores", stores),
            *bodies[6:],
            ("end", {"length": 1204, "steps": 400}),
        ]
        message = {"role": "assistant", "reasoning": "word " * 480, "content": "word " * 320}
        choice = {"index": 0, "message": message, "finish_reason": "stop", "token_ids": tokens[:1000]}
        response = {
            "object": "chat.completion",
            "choices": [choice],
            "usage": {"completion_tokens": 1000},
            "prompt_token_ids": prompt,
        }
        outputs.append(([(kind, compact(body)) for kind, body in bodies], compact(response)[1:]))
    for rank in (0, 1):
        process = f"0123abcd.{rank}.aaaaaa"
        with (folder / f"rank-{rank}.log").open("wb") as log:
            log.writelines(records.lines(process, 0, "header", "-", 0, 0, compact(header(Story("")))))
            for first in range(0, count, at_once):
                for piece in range(len(outputs[0][0])):
                    for serial in range(first, min(first + at_once, count)):
                        kind, body = outputs[serial % 97][0][piece]
                        log.writelines(
                            records.lines(
                                process, serial * 14 + piece, kind, f"chatcmpl-{serial:016x}", serial, piece, body
                            )
                        )
    with (folder / "responses.jsonl").open("wb") as file:
        file.writelines(b'{"id":"chatcmpl-%016x",%s\n' % (serial, outputs[serial % 97][1]) for serial in range(count))
    return ["--logs", folder / "rank-0.log", folder / "rank-1.log", "--response", folder / "responses.jsonl"]


def write_anvil(folder, count):
    folder.mkdir()
    with (folder / "worker.log").open("wb") as log, (folder / "responses.jsonl").open("wb") as responses:
        for serial in range(1, count + 1):
            evidence = traced("r " * 15 + "X! " + "a " * 14 + "$", anvil=True, serial=serial, budget=15)
            log.write(evidence.log)
            responses.write(compact(evidence.responses[0]) + b"\n")
    return ["--logs", folder / "worker.log", "--response", folder / "responses.jsonl"]


def fleet(folder):
    count = int(os.environ.get("REQUESTS", 100_000))
    files = write_fleet(folder / "fleet", count)
    plain = seconds([sys.executable, "-c", HASH_AND_PARSE, *(path for path in files if isinstance(path, Path))])
    ours = seconds([*ANALYZE, *files, "--output", folder / "receipt.json"])
    with (folder / "receipt.json").open() as receipt:
        head = json.loads(receipt.read(1 << 16).partition(',\n  "requests": [')[0] + "}")
    assert head["summary"]["closes"]["forced"] == count
    show(
        f"{count:,} requests, over hashing and parsing with orjson",
        ours / plain,
        3,
        detail=f"{ours:.1f} s, {plain:.1f} s",
    )
    show("  peak memory", peak_megabytes([*ANALYZE, *files]), 500, " MB")
    one_core = seconds(["taskset", "-c", str(min(os.sched_getaffinity(0))), *ANALYZE, *files])
    show("  on one core, over the same", one_core / plain)
    tenth = seconds([*ANALYZE, *write_fleet(folder / "tenth", count // 10)], 2)
    show("  ten times the input", ours / tenth, 12)


def scaling(folder):
    small, large = (seconds([*ANALYZE, *write_anvil(folder / f"anvil-{count}", count)], 2) for count in (200, 2000))
    show("marker-trace/v1: ten times the input", large / small, 12, detail=f"{large:.1f} s, {small:.1f} s")


def skipping(folder):
    evidence = traced("r r X! a $")
    _, responses = evidence.write(folder)
    noise = (
        "(APIServer pid=17) INFO 12-25 11:27:39 [loggers.py:310] Engine 000: Avg prompt throughput: 812.4 tokens/s\n"
    )
    carriers = {
        "plain": lambda line: line,
        "Kubernetes": lambda line: f"2026-10-06T00:17:09.669794202+00:00 stdout F {line}",
        "journald": lambda line: f"Dec 25 11:27:39 host unit[17]: {line}",
        "Slurm": lambda line: f"3: {line}",
        "Docker": lambda line: compact({"log": line, "stream": "stdout", "time": "T"}).decode() + "\n",
    }
    for name, wrap in carriers.items():
        with (folder / "noisy.log").open("w") as log:
            for line in evidence.log.decode().splitlines(keepends=True):
                log.write(wrap(noise) * 100_000 + wrap(line))
        plain = seconds(["sh", "-c", 'sha256sum "$0" && grep -cF MARKERTRACE/ "$0" | cat', folder / "noisy.log"], 3)
        ours = seconds([*ANALYZE, "--logs", folder / "noisy.log", "--response", responses], 3)
        size = (folder / "noisy.log").stat().st_size >> 20
        show(f"skipping {name} lines, over sha256sum and grep -cF", ours / plain, 3, detail=f"{size} MiB")


def replay(folder):
    if not EVIDENCE.is_dir():
        print("The real GPU evidence is not beside this checkout, so its replay is not measured.")
        return
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as for anyone after their first run
    files = ["--logs", EVIDENCE / "serving-worker-traces.log", "--startup-logs", EVIDENCE / "startup-receipts.log"]
    files += ["--response", EVIDENCE / "response.json", "--rules", "stop-aware"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    python = folder / "bare" / "bin" / "python"
    pairs = [
        (seconds([python, ANALYZE[1], *files]), seconds([python, "-c", "import json, hashlib, argparse"]))
        for _ in range(30)
    ]
    ours, bare = map(min, zip(*pairs, strict=True))
    show("replaying the GPU evidence", ours, 0.3, " s")
    show("  over a bare Python start", ours / bare)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fleet, scaling, skipping, replay)}
    print(machine())
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
