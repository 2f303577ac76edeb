"""Other ways to run vLLM. Each starts a server of its own."""

import dataclasses
import json
import sys

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import server_starts
from markertrace.format import records
from markertrace.rehearsal.model import alphabet, path, write_model
from markertrace.rehearsal.server import CpuServer
from markertrace.runtime_patches.builds.releases import OUTPUT_PROCESSOR
from tests.conftest import ROOT
from tests.patches.trees import edit, whole_copy
from tests.ray_cluster import run_with_ray
from tests.releases.environments import site_packages
from tests.server.client import CLOSE, LIVE, WITNESS, Client, ask_while_preempting, assert_vllm_agrees, seeded_requests
from tests.server.seeded_findings import assert_findings_need_no_log

pytestmark = pytest.mark.server
SHARDED = [*WITNESS, "--enable-batch-sharded-sampling"]
SHORT = [{"budget": budget, "max_tokens": 10, "logprobs": True, "seed": 1} for budget in (0, 2, 3, 5, None, 1)]


def owners(entry):
    return [rank["rank"] for close in entry["closes"] for rank in close["ranks"] if rank["saw"] == "store"]


@pytest.mark.slow
def test_with_sharded_sampling_only_the_owner_sees_the_store(tiny, tmp_path):
    """Spawned workers, as CUDA often needs, writing a file each, after vLLM's warm-up."""
    env = {"MARKERTRACE_DIR": str(tmp_path / "trace"), "VLLM_WORKER_MULTIPROC_METHOD": "spawn", "PYTHONPATH": str(ROOT)}
    flags = [*SHARDED, "--worker-cls", "tests.server.workers.WarmsUp"]
    with CpuServer(tiny, tmp_path / "log", 2, 3, flags=flags, env=env | LIVE) as server:
        client = Client(server, tmp_path / "trace")
        receipt = assert_vllm_agrees(client, client.ask_all(SHORT * 2))
    assert {tuple(owners(entry)) for entry in receipt["requests"] if entry["closes"]} == {(0,), (1,)}
    assert sorted("api" in file.name for file in (tmp_path / "trace").iterdir()) == [False, False, True]
    assert not any(sentinel in server.log.read_bytes() for sentinel in records.SENTINELS)


def test_in_process_with_no_drafts_a_forced_phrase_and_a_mapped_ring(tmp_path):
    """The forced end is y z </think>, and the natural one </think> alone. After H, this model starts another turn."""
    chain = alphabet()
    edges = {pair: logit for pair, logit in chain.edges.items() if pair[0] != "H"} | path(
        "H", "<|call|>", "<|im_start|>"
    )
    model = write_model(tmp_path / "model", dataclasses.replace(chain, edges=edges, specials=("<|call|>",)))
    markers = json.dumps({"reasoning_start_str": "<think>", "reasoning_end_str": "yz</think>"})
    flags = ["--reasoning-config", markers, "--distributed-executor-backend", "uni"]
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MARKERTRACE_WAIVE": "sampling", "MARKERTRACE_RING": "mapped"}
    with CpuServer(model, tmp_path / "log", flags=flags, env=env) as server:
        client = Client(server)
        assert client.paths() == [("direct", "mapped")]
        prefix = client.ask(2, path="/v1/completions", prompt="<think>x", max_tokens=4)
        receipt = client.receipt(
            client.ask(1, max_tokens=6), prefix, client.ask(1, max_tokens=3), client.ask(0, max_tokens=16)
        )
    whole, after_a_sampled_prefix, cut_by_the_cap, runs_on = receipt["requests"]
    assert "(Worker" not in server.log.read_text()
    assert (whole["forced_indices"], whole["closes"][0]["index"], whole["closes"][0]["was_argmax"]) == (
        [2, 3, 4],
        4,
        False,
    )
    assert (after_a_sampled_prefix["forced_indices"], prefix.tokens()[2]) == ([1, 2], CLOSE)
    assert (cut_by_the_cap["forced_indices"], cut_by_the_cap["closes"]) == ([2], [])
    assert "forced_sequence_broken" not in receipt["summary"]["findings"]
    assert (runs_on["findings"][0]["code"], runs_on["findings"][0]["index"]) == ("missing_stop_token", 12)
    assert "The sampling gate was waived." in receipt["notes"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "count"), [(WITNESS, 144), (SHARDED, 72)], ids=["replicated", "sharded"])
def test_over_200_seeded_requests_agree_with_vllms_own_logits(tiny, tmp_path, flags, count):
    flags = [*flags, "--max-num-batched-tokens", "96", "--block-size", "32"]
    with CpuServer(tiny, tmp_path / "log", 2, 3, flags=flags, env={"VLLM_SERVER_DEV_MODE": "1"} | LIVE) as server:
        client, requests = Client(server), seeded_requests(count, seed=count)
        replies = ask_while_preempting(client, requests[:12]) + client.ask_all(requests[12:])
        receipt = assert_vllm_agrees(client, replies)
    summary = receipt["summary"]
    print(summary, assert_findings_need_no_log(replies, receipt, tiny))
    assert summary["requests"]["reconciled"] >= count


@pytest.mark.slow
def test_under_sharding_a_ranks_fault_spoils_only_its_own_live_verdicts(tiny, tmp_path):
    flags = [*SHARDED, "--worker-cls", "tests.server.workers.LiveNotesFailOnRankOne"]
    one_row = {"path": "/v1/completions", "prompt": "<think>", "max_tokens": 1}  # owners change from step to step
    with CpuServer(tiny, tmp_path / "log", 2, 3, flags=flags, env=LIVE | {"PYTHONPATH": str(ROOT)}) as server:
        client = Client(server)
        reply = client.ask(0, headers={"X-Request-Id": "fault"}, n=6, temperature=0.6, seed=1, **one_row)
        entries = client.receipt(reply)["requests"]
        assert_vllm_agrees(client, client.ask_all(SHORT * 2))
    found = {(*owners(entry), reply.live_verdict(entry["choice"])["status"]) for entry in entries}
    assert found == {(0, "observed"), (1, "unknown")}


@pytest.mark.slow
def test_with_pipeline_parallelism_the_last_stage_traces(tmp_path):
    model = write_model(tmp_path / "model", dataclasses.replace(alphabet(), layers=2))
    with CpuServer(model, tmp_path / "log", flags=[*WITNESS, "--pipeline-parallel-size", "2"]) as server:
        client = Client(server)
        (start,) = assert_vllm_agrees(client, client.ask_all(SHORT))["servers"]
    assert (start["ranks"], start["topology"]["pp"]) == ([0], 2)


@pytest.mark.slow
def test_with_data_parallelism_each_request_belongs_to_its_engine(tiny, tmp_path):
    one_node_for_both = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # vLLM asks only whether it is set
    with CpuServer(
        tiny, tmp_path / "log", flags=[*WITNESS, "--data-parallel-size", "2"], env=one_node_for_both
    ) as server:
        client = Client(server)
        pinned = [request | {"headers": {"X-data-parallel-rank": str(n % 2)}} for n, request in enumerate(SHORT)]
        receipt = assert_vllm_agrees(client, client.ask_all(pinned))
    assert len({entry["engine"] for entry in receipt["requests"]}) == 2


@pytest.mark.slow
def test_each_of_two_api_servers_records_its_own_outputs(tiny, tmp_path):
    env = {"MARKERTRACE_DIR": str(tmp_path / "trace"), "MARKERTRACE_MAX_AGE": "1d", "PYTHONPATH": str(ROOT)}
    with CpuServer(tiny, tmp_path / "log", flags=["--api-server-count", "2"], env=env) as server:
        asked = 0
        while len([file for file in (tmp_path / "trace").glob("markertrace-api-*") if file.stat().st_size]) < 2:
            client = Client(server, tmp_path / "trace")  # a new connection, which either server may take
            client.ask(0, max_tokens=2)
            asked += 1
            assert asked < 100
        client.settle()
    entries = analyze(logs=[tmp_path / "trace"]).entries()
    assert [(entry["status"], entry["forced_indices"]) for entry in entries] == [("reconciled", [1])] * asked


@pytest.mark.slow
def test_behind_the_rust_front_end_there_is_no_servers_record_and_saved_responses_reconcile(tiny, tmp_path):
    with CpuServer(tiny, tmp_path / "log", env={"VLLM_USE_RUST_FRONTEND": "1"}) as server:
        client = Client(server)
        replies = [client.ask(2, max_tokens=5), client.ask(1, path="/v1/completions", prompt="<think>", max_tokens=3)]
        saved = client.receipt(*replies)["requests"]
    assert [(entry["status"], entry["forced_indices"]) for entry in saved] == [("reconciled", [3]), ("reconciled", [1])]
    assert records.SERVER_SENTINEL not in server.log.read_bytes()
    alone = [
        (entry["status"], [reason["code"] for reason in entry["reasons"]], entry["closes"][0]["verdict"])
        for entry in analyze(logs=[server.log]).entries()
    ]
    assert alone == [("not_reconciled", ["no_server_record"], "forced")] * 2


@pytest.mark.slow
def test_a_server_whose_front_end_is_not_recognised_traces_without_its_record(tiny, tmp_path):
    site = whole_copy(site_packages(sys.executable), tmp_path / "site")
    edit(site / OUTPUT_PROCESSOR, "        internal_req_ids = []\n", "        internal_req_ids = list()\n")
    with CpuServer(tiny, tmp_path / "log", env={"PYTHONPATH": f"{site}:{ROOT}"}) as server:
        client = Client(server)
        assert client.entry(client.ask(2, max_tokens=5))["forced_indices"] == [3]
    assert server.log.read_text().count("Going on without the server's record") == 1
    assert records.SERVER_SENTINEL not in server.log.read_bytes()


def serve_on_ray(model, log):
    with CpuServer(model, log, 2, 3, flags=[*WITNESS, "--distributed-executor-backend", "ray"]) as server:
        client = Client(server)
        assert_vllm_agrees(client, client.ask_all(SHORT))


@pytest.mark.slow
def test_the_ray_executor(tiny, tmp_path):
    env = {"RAY_OVERRIDE_RESOURCES": '{"NPU": 2}', "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    env["__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"] = "markertrace.rehearsal.plugin.register"  # before vLLM's plugins
    run_with_ray(f"{__name__}:serve_on_ray", tiny, tmp_path / "log", **env)
    assert "(RayWorker" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_pretrained_model_with_a_close_of_three_tokens(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with CpuServer(
        model, tmp_path / "log", flags=["--reasoning-parser", "", "--kv-cache-memory-bytes", "300000000"]
    ) as server:
        client = Client(server)
        prompt = {"path": "/v1/completions", "prompt": "What is 2 + 2?\n<think> Two and", "max_tokens": 8}
        receipt = client.receipt(client.ask(4, **prompt), client.ask(**prompt))
    forced, free = receipt["requests"]
    assert len(server_starts([server.log])[0].markers.natural_end) == 3
    assert (receipt["status"], forced["closes"][0]["origins"], forced["forced_indices"]) == (
        "reconciled",
        ["forced"] * 3,
        [2, 3, 4],
    )
    assert free["forced_indices"] == []
