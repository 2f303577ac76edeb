"""Releases on the V2 runner, each on its own torch, patched as an image is and served by plain `vllm serve`."""

import hashlib
import json
import re
import shutil
import time
from pathlib import Path

import httpx
import pytest

from markertrace import rehearsal
from markertrace.errors import Refused
from markertrace.format import records
from markertrace.format.header import sources_digest
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.builds.releases import TOP_P, listed
from markertrace.runtime_patches.runners.sleep import SLEEP_WARNING
from tests.patches.trees import change_the_kernel, edit, make_fork, markertrace, whole_copy
from tests.releases.environments import python_with, quick_start_settings, site_packages

pytestmark = [pytest.mark.slow, pytest.mark.server]

LOADING = "Loading weights"
# The model says <think>a..z</think>ABCDEFGH. Each request comes with its close's index and verdict.
REQUESTS = [
    ({"temperature": 0, "thinking_token_budget": 3}, (4, "forced")),
    ({"temperature": 0, "thinking_token_budget": 40}, (27, "sampled")),
    ({"temperature": 0.1, "top_p": 0.95, "seed": 1, "thinking_token_budget": 2}, (3, "forced")),
]


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def installed(monkeypatch):
    """Gives a release's Python, and a copy of its vLLM to patch."""

    def install(version):
        for name, value in quick_start_settings(version).items():
            monkeypatch.setenv(name, value)
        python = python_with(version)
        return python, whole_copy(site_packages(python), Path("site").resolve())

    return install


def patch(site):
    markertrace("patch", "apply", "marker-trace", "split-top-p", "eos-override", "--site-packages", site)
    # The payload hides the checkout, so what lets vLLM run on a CPU comes as a distribution of its own.
    shutil.copytree(Path(rehearsal.__file__).parent, site / "markertrace/rehearsal")
    info = site / "rehearsal-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: rehearsal\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.general_plugins]\ncpu = markertrace.rehearsal.plugin:register\n"
        "[vllm.platform_plugins]\ncpu = markertrace.rehearsal.plugin:platform\n"
    )


def server(python, site, env=None, **options):
    env = {"PYTHONPATH": str(site), "MARKERTRACE": "1"} | (env or {})
    return CpuServer(write_model(Path("model")), Path("server.log"), traced=False, python=python, env=env, **options)


def reconcile(python, site, **options):
    with server(python, site, drafts=3, **options) as running, open("responses.jsonl", "w") as responses:
        for settings, _ in REQUESTS:
            body = {"messages": [{"role": "user", "content": "hi"}], "return_token_ids": True, **settings}
            url = f"{running.url}/v1/chat/completions"
            print(httpx.post(url, json=body, timeout=300, trust_env=False).raise_for_status().text, file=responses)
        wait_for_the_ends(len(REQUESTS) * running.ranks)
    assert LOADING in Path("server.log").read_text()
    receipt = analyze("server.log", exit=0)
    closes = [[(close["index"], close["verdict"]) for close in entry["closes"]] for entry in receipt["requests"]]
    assert closes == [[close] for _, close in REQUESTS]
    alone = json.loads(markertrace("analyze", "--logs", "server.log", "--json"))
    assert (alone["status"], alone["summary"]["closes"]) == ("reconciled", receipt["summary"]["closes"])
    return receipt


def wait_for_the_ends(count):
    """A request's end is logged after its response, and vLLM kills its workers when it is told to stop."""
    deadline = time.monotonic() + 60
    while sum(record.kind == "end" for record in logged()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def analyze(log, exit):
    return json.loads(markertrace("analyze", "--logs", log, "--response", "responses.jsonl", "--json", exit=exit))


def logged():
    lines = Path("server.log").read_bytes().splitlines()
    found = (records.parse(line[line.index(records.PREFIX) :]) for line in lines if records.PREFIX in line)
    return list(filter(None, found))


def headers():
    """The first of each rank."""
    pieces, found = {}, {}
    for record in logged():
        if record.kind.rstrip(records.CONTINUED) == "header":
            pieces[record.rank] = pieces.get(record.rank, b"") + record.body
            if record.kind == "header":
                found.setdefault(record.rank, json.loads(pieces.pop(record.rank)))
    return found


@pytest.mark.parametrize("version", ["0.30.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0"])
def test_a_release_is_traced_and_reconciled_on_its_own_torch(installed, version):
    [release] = [each for each in listed() if each.version == version]
    python, site = installed(version)
    patch(site)
    reconcile(python, site)
    [header] = headers().values()
    assert (header["vllm"], header["torch"].partition("+")[0]) == (release.version, release.torch)
    assert header["patches"][0] == "marker-trace"


def test_a_fork_that_trims_at_a_stop_token_is_reconciled_and_its_ranks_must_agree(installed):
    python, site = installed("0.30.0")
    patch(make_fork(site))
    reconcile(python, site, ranks=2)
    real = hashlib.sha256((site / TOP_P).read_bytes()).hexdigest()
    assert [(h["vllm"], h["releases"], h["sources"][TOP_P]) for h in headers().values()] == [
        ("0.1.dev21830", ["0.30.0"], real)
    ] * 2

    sources = headers()[1]["sources"]
    swaps = {real: "0" * 64, sources_digest(sources): sources_digest(sources | {TOP_P: "0" * 64})}
    Path("other.log").write_bytes(b"".join(record.line() for record in swapped(logged(), 1, swaps)))
    [reason] = analyze("other.log", exit=1)["requests"][0]["reasons"]
    assert reason["code"] == "builds_differ"
    assert TOP_P in reason["message"]


def swapped(log, rank, swaps):
    """As if `rank` had logged other hashes. A hash may lie across two lines."""
    text = b"".join(record.body for record in log if record.rank == rank)
    for old, new in swaps.items():
        text = text.replace(old.encode(), new.encode())
    for record in log:
        size = len(record.body) * (record.rank == rank)
        yield record._replace(body=text[:size]) if size else record
        text = text[size:]


def test_an_accepted_build_is_reconciled_and_its_receipt_says_unlisted(installed):
    python, site = installed("0.35.0")
    change_the_kernel(site)
    markertrace("patch", "check", site, "--accept")
    patch(site)
    assert "unlisted build" in json.dumps(reconcile(python, site))


def refusal(python, site, env=None):
    with pytest.raises(Refused), server(python, site, env):
        pass
    log = Path("server.log").read_text()
    assert LOADING not in log
    return re.findall(r"^markertrace: (.*)", log, re.MULTILINE)[0]


@pytest.mark.parametrize("version", ["0.24.0", "0.25.1", "0.26.0", "0.27.1"])
def test_a_v2_runner_with_no_budget_is_refused_before_weights_load(installed, version):
    python, site = installed(version)
    patch(site)
    assert "Set VLLM_USE_V2_MODEL_RUNNER=0" in refusal(python, site)


def test_the_non_triton_cpu_sampler_is_refused_before_weights_load(installed):
    python, site = installed("0.35.0")
    patch(site)
    # vLLM chooses it only on CPUs other than x86.
    edit(site / "vllm/v1/worker/cpu_worker.py", "if current_platform.uses_standalone_cpu_model_runner():", "if True:")
    assert "StandaloneCPUModelRunner uses the non-Triton CPU sampler" in refusal(python, site)


def test_an_unknown_kernel_is_refused_before_weights_load(installed):
    python, site = installed("0.35.0")
    patch(site)
    change_the_kernel(site)
    assert "_thinking_budget_kernel" in refusal(python, site)


def test_a_server_whose_sleep_would_wipe_the_markers_warns(installed):
    python, site = installed("0.33.0")
    patch(site)
    # vLLM has no sleep mode on a CPU, so this server can take the flag but cannot sleep. test_sleep.py does that.
    signature = "def is_sleep_mode_available(self) -> bool:"
    edit(site / "vllm/platforms/interface.py", signature, f"{signature}\n        return True")
    with server(python, site, flags=["--enable-sleep-mode"]):
        assert Path("server.log").read_text().count(f"markertrace: {SLEEP_WARNING}") == 1
