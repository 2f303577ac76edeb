"""What a tracer must get right, on one real server: TP2, DCP2, three MTP drafts and live verdicts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from markertrace.format import records
from markertrace.rehearsal.server import CpuServer
from tests.server.client import (
    CLOSE,
    END,
    LIVE,
    OPEN,
    WITNESS,
    Client,
    Reply,
    ask_while_preempting,
    assert_vllm_agrees,
    seeded_requests,
)
from tests.server.sdks import assert_the_log_alone_answers

pytestmark = pytest.mark.server
FLAGS = [*WITNESS, "--enable-trace-replay", "--max-num-batched-tokens", "96", "--block-size", "32"]


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    env = {"MARKERTRACE_DETAIL": "steps", "VLLM_SERVER_DEV_MODE": "1"} | LIVE
    with CpuServer(tiny, tmp_path_factory.mktemp("log") / "server.log", 2, 3, flags=FLAGS, env=env) as server:
        yield Client(server)


def stores(entry, rank=0):
    return entry["output"]["ranks"][rank]["stores"]


def codes(items):
    return [item["code"] for item in items]


def test_both_ranks_log_a_passed_receipt_before_any_weight_loads(client):
    before_loading = client.server.log.read_bytes().partition(b"Loading model from scratch")
    logged = [records.parse(line) for line in before_loading[0].splitlines()]
    assert before_loading[1]
    assert {r.rank for r in logged if r and r.body.startswith(b'{"status":"passed"')} == {0, 1}


def test_both_ranks_launch_directly_and_copy_their_slabs(client):
    assert client.paths() == [("direct", "copied")] * 2


def test_a_seeded_set_agrees_with_vllms_own_logits(client):
    closes = assert_vllm_agrees(client, client.ask_all(seeded_requests(24, seed=1)))["summary"]["closes"]
    assert closes["forced"] >= 10
    assert closes["sampled"] >= 3
    assert "vllm:prefix_cache_hits_total" in (metrics := client.http.get("/metrics").text)
    assert any(
        float(line.split()[-1]) for line in metrics.splitlines() if line.startswith("vllm:prefix_cache_hits_total")
    )


def test_plain_sdk_requests_on_every_route_reconcile_from_the_log_alone(client):
    assert_the_log_alone_answers(client)


def test_most_stores_are_thrown_away(client):
    entry = client.entry(client.ask(5))
    assert [(store["row"], store["kept"]) for store in stores(entry)] == [(1, True), (2, False), (3, False)]
    assert stores(entry, rank=1) == stores(entry)
    assert (entry["closes"][0]["was_argmax"], entry["closes"][0]["top_token"]) == (False, 69)  # "f"
    assert 0.1 < entry["closes"][0]["probability"] < 0.2


def test_a_forced_close_can_be_an_accepted_draft_that_the_model_wanted(client):
    (close,) = client.entry(client.ask(26))["closes"]
    assert (close["verdict"], close["accepted_draft"], close["was_argmax"]) == ("forced", True, True)


def test_workers_commit_past_the_end_even_a_forced_close(client):
    entry = client.entry(client.ask(4, max_tokens=5, stop=["c"]))
    assert (entry["status"], entry["closes"], entry["forced_indices"]) == ("reconciled", [], [])
    assert entry["findings"][-1]["evidence"]["forced_indices"] == [5]
    assert entry["ended"] == {"by": "stop_string", "proof": "response"}


def test_choices_prompts_and_client_ids_all_find_their_trace(client):
    short = {"budget": 1, "max_tokens": 4}
    replies = [
        client.ask(**short, headers={"X-Request-Id": "mine-12345678"}),
        client.ask(**short, request_id="long " * 300 + "é"),
        client.ask(**short, path="/v1/completions", prompt=["1", "<think>ab"], n=2, temperature=0.6, seed=1),
        client.ask(**short, path="/v1/completions", prompt=["1", "1"], stream=True),
    ]
    entries = client.receipt(*replies)["requests"]
    assert [entry["forced_indices"] for entry in entries] == [[2], [2], [2], [2], [0], [0], [2], [2]]


def test_hidden_reasoning_removes_the_token_ids_so_only_the_servers_record_can_reconcile_it(client):
    reply = client.ask(1, max_tokens=4, include_reasoning=False)
    (reason,) = client.entry(reply, rules="stop-aware/1")["reasons"]
    assert "include_reasoning" in reason["message"]
    assert client.entry(reply)["forced_indices"] == [2]


def test_two_requests_with_one_id_are_ambiguous(client):
    prompt = {"path": "/v1/completions", "prompt": "<think>xyz", "max_tokens": 2, "headers": {"X-Request-Id": "twin"}}
    forced, sampled = client.ask(3, **prompt), client.ask(9, **prompt)
    assert (forced.id, forced.tokens()) == (sampled.id, sampled.tokens())
    assert codes(client.entry(forced)["reasons"]) == ["ambiguous_request"]


def test_a_budget_in_the_template_arguments_never_arrives_and_no_kernel_runs(client):
    entry = client.entry(client.ask(chat_template_kwargs={"thinking_token_budget": 2}, stop=["B"]))
    assert codes(entry["findings"])[0] == "budget_not_received"
    assert (entry["closes"][0]["verdict"], entry["closes"][0]["ranks"][0]["saw"]) == ("sampled", "no_budget_in_batch")


def test_commits_are_made_again_after_a_preemption(client):
    requests = [{"budget": budget, "logprobs": True, "seed": 1} for budget in (9, 17, 26, None)]
    assert_vllm_agrees(client, ask_while_preempting(client, requests))


def test_a_mention_of_the_marker_spends_the_budget_and_discarded_chunks_get_stores(client):
    entry = client.entry(client.ask(3, "what is <think> for? " + "words " * 35, max_tokens=3))
    assert [(close["index"], close["verdict"]) for close in entry["closes"]] == [(0, "forced")]
    assert [(store["index"], store["kept"]) for store in stores(entry)][:3] == [(0, False), (0, False), (0, True)]
    assert "budget_spent_by_prompt" in codes(entry["findings"])


@pytest.mark.parametrize(
    ("fields", "shaping"), [({"allowed_token_ids": [CLOSE]}, ["allowed_ids"]), ({"logit_bias": {CLOSE: 100}}, ["bias"])]
)
def test_others_can_write_a_close_and_write_it_again(client, fields, shaping):
    entry = client.entry(client.ask(20, path="/v1/completions", prompt="<think>a", max_tokens=2, **fields))
    assert [(close["verdict"], close["shaping"]) for close in entry["closes"]] == [("sampled", shaping)] * 2
    assert ("repeated_close", 1) in [(finding["code"], finding["index"]) for finding in entry["findings"]]


def test_replayed_tokens_are_unknown_by_name(client):
    """Only vLLM's token API takes them. Its reply leaves the prompt out, so that is put back."""
    body = {"token_ids": [65], "sampling_params": {"trace_decode_token_ids": [OPEN, CLOSE], "max_tokens": 2}}
    (choice,) = client.http.post("/inference/v1/generate", json=body).json()["choices"]
    assert choice["token_ids"] == [OPEN, CLOSE]
    reply = Reply(body, json.dumps({"prompt_token_ids": [65], "choices": [choice]}))
    assert codes(client.entry(reply)["reasons"]) == ["replayed_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_twins_on_the_generate_route_are_told_apart_by_request_id(client, stream):
    def generate(budget):
        settings = {"thinking_token_budget": budget, "temperature": 0, "max_tokens": 30}
        body = {"token_ids": [71, 76, 198], "sampling_params": settings, "stream": stream, "return_token_ids": True}
        return Reply(body, client.http.post("/inference/v1/generate", json=body).raise_for_status().text)

    forced, sampled = generate(26), generate(40)
    assert forced.tokens() == sampled.tokens()
    assert [entry["forced_indices"] for entry in client.receipt(forced, sampled)["requests"]] == [[27], []]


def test_beam_search_is_unknown_by_name(client):
    entries = client.receipt(client.ask(use_beam_search=True, n=2, max_tokens=2))["requests"]
    assert {code for entry in entries for code in codes(entry["reasons"])} == {"beam_search"}


def test_ignore_eos_leaves_it_in_the_middle_and_repetition_ends_a_request(client):
    detection = {"max_pattern_size": 1, "min_pattern_size": 1, "min_count": 3}
    reply = client.ask(0, ignore_eos=True, repetition_detection=detection)
    entry = client.entry(reply)
    assert END in reply.tokens()[:-1]
    assert (entry["status"], entry["ended"]["by"]) == ("reconciled", "repetition")


def test_the_cap_on_the_whole_length_is_proved(client):
    entry = client.entry(client.ask(max_tokens=None, text="x" * 489))
    assert (entry["tokens"], entry["ended"]["proof"]) == (4, "trace")
    assert codes(entry["findings"])[0] == "reasoning_exhausted"


def test_an_aborted_request_ends_and_leaves_its_slot_clean(client):
    body = {"model": "tiny", "prompt": "<think>", "max_tokens": 400, "ignore_eos": True, "thinking_token_budget": 1}
    with client.http.stream("POST", "/v1/completions", json=body | {"stream": True, "request_id": "cut"}) as stream:
        next(stream.iter_lines())
    client.wait_for(lambda: [record.kind for record in client.records("cmpl-cut")].count("end") == 2)
    assert json.loads(client.records("cmpl-cut")[-1].body)["length"] < 200
    assert client.entry(client.ask(max_tokens=4))["forced_indices"] == []


def test_the_end_is_written_though_no_step_follows_it(client):
    reply = client.ask(0, max_tokens=2)
    client.wait_for(lambda: {record.rank for record in client.records(reply.id) if record.kind == "end"} == {0, 1})
    assert client.entry(reply)["status"] == "reconciled"


def test_two_ranks_on_one_descriptor_tear_no_line(client):
    client.ask_all([{"budget": 1, "max_tokens": 6}] * 4)
    client.settle()
    lines = [
        line[line.index(records.SENTINEL) :]
        for line in client.server.log.read_bytes().splitlines()
        if records.SENTINEL in line
    ]
    assert len(lines) > 40
    assert all(records.parse(line) and line.isascii() and len(line) < 899 for line in lines)
    assert not client.records("_warmup")


def test_tracing_changes_no_token_and_when_off_leaves_no_line(client, tiny, tmp_path):
    requests = [request | {"max_tokens": 10} for request in seeded_requests(24, seed=2)[:8]]
    with CpuServer(tiny, tmp_path / "log", 2, 3, traced=False, flags=FLAGS) as server, ThreadPoolExecutor(2) as pool:
        traced, plain = pool.map(lambda asker: asker.ask_all(requests, at_once=1), (client, Client(server)))
    assert any(request.get("top_p") for request in requests)
    assert [(reply.tokens(), reply.tokens(1)) for reply in traced] == [
        (reply.tokens(), reply.tokens(1)) for reply in plain
    ]
    assert not any(sentinel in server.log.read_bytes() for sentinel in records.SENTINELS)
