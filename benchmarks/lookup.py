"""`markertrace show` against `grep -cF` on a gigabyte of logs.

python -m benchmarks.lookup [folder] [stdout] [kubernetes]
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures import children_seconds, machine, show
from markertrace.format import records
from markertrace.runtime_patches.tracer.log import HEADER_EVERY_BYTES
from tests.traces import IDS, Story, compact, header, parsed, prefix_of, traced

GIGABYTE = int(os.environ.get("LOG_BYTES", 10**9))
FILE_BYTES = 64 << 20
ABSENT = "chatcmpl-93911575912abeec"
ACCESS_LINE = b'(APIServer pid=17) INFO:     10.0.0.7:51234 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
STATS_LINE = b"(APIServer pid=17) INFO 12-25 11:27:39 [loggers.py:310] Engine 000: Avg prompt throughput: 812.4\n"
SHOW = [sys.executable, "-m", "markertrace", "show"]


def one_request():
    """The records of 1,000 tokens with a forced close, on two ranks and from the server."""
    chance = random.Random(0)
    words = {f"w{number}": chance.randrange(200, 150_000) for number in range(998)}
    IDS.update(words)
    output = [*list(words)[:600], "X!", *list(words)[600:], "$"]
    evidence = traced(" ".join(output), budget=600, max_tokens=4096, suffix="0123abcd", time=1_790_000_000)
    found = ((parsed(line), prefix_of(line)) for line in evidence.lines)
    return [(record, prefix) for record, prefix in found if record.request != records.NO_REQUEST]


def traffic(size):
    """Pairs of a process and its next lines, with each rank's header as often as a tracer repeats it."""
    chance, request, since_header = random.Random(1), one_request(), {}
    serial = written = 0
    while written < size:
        serial += 1
        name, by_process = f"chatcmpl-{chance.getrandbits(64):016x}", {}
        for record, prefix in request:
            lines = by_process.setdefault(record.process, [])
            if prefix == records.PREFIX and since_header.get(record.process, size) > HEADER_EVERY_BYTES:
                lines += records.lines(record.process, serial, "header", "-", 0, 0, compact(header(Story(""))))
                since_header[record.process] = 0
            lines += records.lines(*record._replace(sequence=serial, request=name, serial=serial), prefix=prefix)
        for process, lines in by_process.items():
            text = b"".join(lines)
            written += len(text)
            since_header[process] = since_header.get(process, 0) + len(text)
            yield name, process, text


def folder(place):
    """As under MARKERTRACE_DIR: a series of files for each process."""
    sizes, names = {}, []
    for name, process, text in traffic(GIGABYTE):
        sizes[process] = sizes.get(process, 0) + len(text)
        with (place / f"markertrace-{process}-{sizes[process] // FILE_BYTES:06d}.log").open("ab") as file:
            file.write(text)
        names.append(name)
    return names[len(names) // 2]


def stdout(place, prefix=b""):
    """One file, in which vLLM's own lines outnumber the records."""
    noise, names = (ACCESS_LINE + STATS_LINE) * 8, []
    with (place / "server.log").open("wb") as file:
        for name, _, text in traffic(GIGABYTE):
            file.write(prefix + (text + noise)[:-1].replace(b"\n", b"\n" + prefix) + b"\n")
            names.append(name)
            if file.tell() > GIGABYTE:
                break
    return names[len(names) // 2]


def kubernetes(place):
    """A node's own file, whose carrier can cut lines, so that every line is read."""
    return stdout(place, b"2026-10-06T00:17:09.669794202Z stdout F ")


def seconds(command, exit_code):
    """Of processor time, which other work on the machine disturbs less. Both commands search on one core."""
    before = children_seconds()
    # grep stops at the first match if its output goes nowhere, so the output is taken.
    result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"})
    assert result.returncode == exit_code, (command, result.stdout)
    return children_seconds() - before


def measure(layout, place, rounds):
    logs, small = place / "logs", place / "small.log"
    logs.mkdir()
    present = layout(logs)
    small.write_bytes(traced("r X! a $", id=present, suffix="0123abcd").log)
    files = sorted(logs.iterdir())
    for name, request_id, exit_code in (("found", present, 0), ("not found", ABSENT, 1)):
        commands = (
            [*SHOW, request_id, "--logs", logs],
            [*SHOW, request_id, "--logs", small],
            ["grep", "-cF", request_id, *files],
        )
        times = [[seconds(command, exit_code) for command in commands] for _ in range(rounds)]
        ours, start, grep = map(min, zip(*times, strict=True))
        show(
            f"{layout.__name__}, {name}: less its start, over grep -cF",
            (ours - start) / grep,
            None if layout is kubernetes else 2,
            detail=f"{ours:.2f} s, of which {start:.2f} s to start; grep {grep:.2f} s",
        )


if __name__ == "__main__":
    layouts = {layout.__name__: layout for layout in (folder, stdout, kubernetes)}
    print(machine())
    for wanted in sys.argv[1:] or layouts:
        with tempfile.TemporaryDirectory() as scratch:
            measure(layouts[wanted], Path(scratch), rounds=1 if wanted == "kubernetes" else 5)
