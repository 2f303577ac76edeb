"""The V2 runner of older releases, each on its own torch: traced, held against vLLM's logits, and then untraced."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from tests.patches.trees import markertrace, whole_copy
from tests.releases.environments import python_with, release_environment, site_packages
from tests.server.client import WITNESS, Client, ask_while_preempting, assert_vllm_agrees

pytestmark = [pytest.mark.slow, pytest.mark.server]

WITH_LOGITS = {"logprobs": True, "vllm_xargs": {"markertrace": 1}}
SAMPLED = {"temperature": 0.6, "top_p": 0.95, "seed": 1}
REQUESTS = [
    request | WITH_LOGITS
    for request in (
        {"budget": 0},
        {"budget": 5, "stop": ["C"]},
        {"budget": None},
        {"budget": 40, "max_tokens": 4},
        {"budget": 3, "stream": True},
        {"budget": 2, "n": 2, "max_tokens": 8, **SAMPLED},
    )
]
TO_PREEMPT = [{"budget": 20, "max_tokens": 80, "ignore_eos": True} | WITH_LOGITS] * 2


class Setup(NamedTuple):
    version: str
    drafts: int
    ranks: int
    preempts: bool


SETUPS = [
    Setup("0.28.0", drafts=0, ranks=1, preempts=True),
    Setup("0.29.0", drafts=3, ranks=2, preempts=False),
    Setup("0.31.0", drafts=3, ranks=1, preempts=True),
]


@contextlib.contextmanager
def serving(setup, site, log, traced):
    env = release_environment(setup.version, site) | {"MARKERTRACE_LIVE": str(int(traced))}
    flags = [*WITNESS, "--tensor-parallel-size", str(setup.ranks)]
    options = {"drafts": setup.drafts, "traced": traced, "python": python_with(setup.version)}
    with CpuServer(log.with_name("model"), log, flags=flags, env=env, **options) as server:
        client = Client(server)
        assert client.http.get("/version").json()["version"] == setup.version
        yield client


def verdicts(entries):
    return sorted(map(verdict_of, entries))


def verdict_of(entry):
    response_id = entry["id"].rpartition("_")[2]  # a log puts a sample's number first
    closes = [(close["index"], close["verdict"]) for close in entry["closes"]]
    return response_id, entry["status"], entry["forced_indices"], closes


def tokens_of(replies):
    return [reply.tokens(number) for reply in replies for number in range(reply.request.get("n", 1))]


class TracedRun(NamedTuple):
    setup: Setup
    site: Path
    client: Client
    replies: list
    preempted: list


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: setup.version)
def run(request, tmp_path_factory):
    """What a traced server answered. It has stopped, and its log is whole."""
    setup, folder = request.param, tmp_path_factory.mktemp("served")
    write_model(folder / "model")
    site = whole_copy(site_packages(python_with(setup.version)), folder / "site")
    markertrace("patch", "apply", "split-top-p", "eos-override", "--site-packages", site)
    with serving(setup, site, folder / "traced.log", traced=True) as client:
        replies = client.ask_all(REQUESTS)
        preempted = ask_while_preempting(client, TO_PREEMPT) if setup.preempts else []
        client.settle()
    return TracedRun(setup, site, client, replies, preempted)


def test_responses_and_the_log_alone_reconcile_and_agree_with_vllms_own_logits(run):
    entries = assert_vllm_agrees(run.client, run.replies + run.preempted)["requests"]
    assert {close["verdict"] for entry in entries for close in entry["closes"]} == {"forced", "sampled"}
    assert {len(entry["output"]["ranks"]) for entry in entries} == {run.setup.ranks}
    assert verdicts(list(analyze(logs=[run.client.trace]).entries())) == verdicts(entries)


def test_the_live_verdict_agrees_with_them_too(run):
    for reply in run.replies + run.preempted:
        if not reply.request.get("stream"):
            live = reply.bodies[0]["choices"][0]["markertrace"]
            assert (live["status"], live["forced_indices"]) == ("observed", reply.witnessed())


def test_the_tokens_are_the_same_with_tracing_off(run):
    with serving(run.setup, run.site, run.site.with_name("untraced.log"), traced=False) as untraced:
        assert tokens_of(untraced.ask_all(REQUESTS)) == tokens_of(run.replies)
        assert not untraced.records()
