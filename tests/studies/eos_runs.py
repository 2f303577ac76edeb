"""A plan and a sweep, run on real CPU servers before and after `eos-override`.

    python -m tests.studies.eos_runs

records the runs again as eos_runs.tar.xz, which the quick tests read.
"""

import dataclasses
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from markertrace.rehearsal.model import TURN_END, TURN_START, alphabet, path, write_model
from markertrace.rehearsal.server import CpuServer
from tests.patches.trees import markertrace, whole_copy
from tests.releases.environments import site_packages

RECORDING = Path(__file__).with_suffix(".tar.xz")
RUNS = {"stock": [], "stock-again": [], "patched": ["eos-override"]}
CALL, CALL_ID, TURN_START_ID, TURN_END_ID = "<|call|>", 260, 256, 257
SEEDS, UNSEEDED = 12, 3
PLAN_HEAD = """
name = "eos"
question = "Does the reply end with its turn?"
constants = { thinking_token_budget = 5, max_tokens = 40 }
gates = { selftest = "any" }
limits = { requests = 16, request_s = 300, window_s = 900 }
"""
SWEEP = """
name = "eos-sweep"
question = "Does the reply end with its turn?"
constants = { temperature = 1, max_tokens = 20 }
sweep = { thinking_token_budget = [2, 5], seeds = 8 }
gates = { selftest = "any" }
limits = { requests = 16, concurrency = 4, request_s = 300, window_s = 900 }
cases = [{ name = "hi", request = "hi.json" }]
"""
SWEPT_REQUEST = {"messages": [{"role": "user", "content": "Hi."}], "n": 2, "stream": True}
SWEEPS = {"stock": "stock-sweep", "patched": "patched-sweep"}


def plan():
    settings = {f"seed-{seed}": f"temperature = 1, seed = {seed}" for seed in range(SEEDS)}
    settings["greedy"] = "temperature = 0"
    settings |= {f"unseeded-{number}": "temperature = 1" for number in range(UNSEEDED)}
    cases = (f'[[cases]]\nname = "{name}"\nprompt = "Hi."\nsettings = {{ {own} }}\n' for name, own in settings.items())
    return PLAN_HEAD + "".join(cases)


def write_calling_model(folder):
    """It ends its turn with a token that the model's own configuration does not stop on, and then takes another."""
    edges = {pair: logit for pair, logit in alphabet().edges.items() if pair[0] != "A"}
    edges |= path("A", CALL, TURN_START, "1", TURN_END)
    return write_model(folder, dataclasses.replace(alphabet(), edges=edges, specials=(CALL,)))


def run_all(folder):
    """Leaves a bundle for each of RUNS and SWEEPS. All servers are asked to stop on CALL; only a patched one does."""
    model = write_calling_model(folder / "model")
    (folder / "eos.toml").write_text(plan())
    (folder / "sweep.toml").write_text(SWEEP)
    (folder / "hi.json").write_text(json.dumps(SWEPT_REQUEST))
    flags = ["--override-generation-config", json.dumps({"eos_token_id": [TURN_END_ID, CALL_ID]})]
    for seed, (name, patches) in enumerate(RUNS.items()):
        site = whole_copy(site_packages(sys.executable), folder / f"{name}-site")
        if patches:
            markertrace("patch", "apply", *patches, "--site-packages", site)
        env = {"PYTHONPATH": f"{site}:{Path(__file__).parents[2]}"}
        # With one --seed, even unseeded requests would draw the same on every fresh server.
        with CpuServer(model, folder / f"{name}.log", flags=[*flags, "--seed", str(seed)], env=env) as server:
            where = ("--endpoint", server.url, "--logs", server.log)
            markertrace("run", folder / "eos.toml", *where, "--out", folder / name)
            if name in SWEEPS:
                markertrace("run", folder / "sweep.toml", *where, "--out", folder / SWEEPS[name])


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def record(folder):
    with tarfile.open(RECORDING, "w:xz") as archive:
        for name in (*RUNS, *SWEEPS.values()):
            markertrace("bundle", "publish", folder / name, "--out", folder / f"{name}-public")
            archive.add(folder / f"{name}-public", name, filter=_without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_all(Path(scratch))
        record(Path(scratch))
