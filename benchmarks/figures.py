"""Prints ratios against their targets."""

import os
import platform
import resource
from pathlib import Path


def machine():
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def children_seconds():
    """The processor time of every child process that has ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def show(name, value, limit=None, unit="x", detail=""):
    verdict = "" if limit is None else f"target {limit:g}{unit}: {'met' if value <= limit else 'MISSED'}"
    print(f"{name:<58} {value:8.2f}{unit:<6} {verdict:<22} {detail}".rstrip(), flush=True)
