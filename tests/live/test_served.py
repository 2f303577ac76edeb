"""The field and the metrics of real servers, read by the official SDKs and by a real Prometheus."""

import collections
import contextlib
import itertools
import json
import re
import subprocess

import anthropic
import httpx
import openai
import pytest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from markertrace.analyzers.findings.finding import CODES, POST_STOP_TAIL
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer, free_port
from tests.conftest import ROOT
from tests.image.rig import require
from tests.releases.environments import python_with
from tests.server.client import CLOSE, Client

pytestmark = pytest.mark.server
ASK = {"vllm_xargs": {"markertrace": 1}}
HELLO = [{"role": "user", "content": "hi"}]
#: A budget of 2 gives <think> a b </think>, and a cap of 5 then cuts the answer.
FORCED_AT_3 = {
    "status": "observed",
    "closes": [{"index": 3, "verdict": "forced", "probability": pytest.approx(0.13, abs=0.01)}],
    "forced_indices": [3],
    "reasoning_tokens": 2,
    "findings": ["answer_cut"],
    "reasons": [],
}
HIDDEN = FORCED_AT_3 | {"closes": [{"verdict": "forced"}], "forced_indices": None, "reasoning_tokens": None}
BUDGET_2 = ASK | {"thinking_token_budget": 2}
CHAT = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "temperature": 0}
RESPONSES = {"model": "tiny", "input": "hi", "temperature": 0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


def live_server(tiny, folder, flags, **env):
    env["MARKERTRACE_WAIVE"] = "sampling"
    return CpuServer(tiny, folder / "log", flags=["--max-model-len", "2048", *flags], env=env)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    gzip = ["--middleware", "starlette.middleware.gzip.GZipMiddleware"]
    with live_server(tiny, tmp_path_factory.mktemp("outputs"), gzip, MARKERTRACE_LIVE="1") as server:
        yield server


@pytest.fixture(scope="module")
def metrics_only(tiny, tmp_path_factory):
    """It has two API servers and no middleware. Its first scrape comes before any request."""
    folder = tmp_path_factory.mktemp("metrics")
    env = {"MARKERTRACE_LIVE": "metrics", "PROMETHEUS_MULTIPROC_DIR": str(folder)}
    with live_server(tiny, folder, ["--api-server-count", "2"], **env) as server:
        server.first_scrape = scrape(server)
        yield server


@pytest.fixture
def openai_client(server):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http)


def post(server, path, body):
    """On a connection of its own, so that any API server may take it."""
    headers = {"X-Request-Id": "same", "Accept-Encoding": "identity"}
    return httpx.post(server.url + path, json=body, headers=headers, trust_env=False, timeout=600)


def scrape(server):
    text = httpx.get(f"{server.url}/metrics", trust_env=False, timeout=60).text
    families = [family for family in text_string_to_metric_families(text) if family.name.startswith("markertrace_")]
    return [sample for family in families for sample in family.samples]


def test_chat_whole_and_streamed(openai_client):
    chat = openai_client.chat.completions
    assert chat.create(**CHAT, extra_body=BUDGET_2).choices[0].markertrace == FORCED_AT_3

    *earlier, last = chat.create(**CHAT, extra_body=BUDGET_2, stream=True)
    assert last.choices[0].markertrace == FORCED_AT_3
    assert not any("markertrace" in chunk.to_json() for chunk in earlier)


def test_the_chat_stream_helper_keeps_it_on_each_message_which_can_be_sent_back(openai_client):
    chat, sampling = openai_client.chat.completions, {"n": 2, "temperature": 0.01, "max_tokens": 9, "stop": "A"}
    with chat.stream(**CHAT | sampling, extra_body=BUDGET_2, stream_options={"include_usage": True}) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [message.markertrace["forced_indices"] for message in messages] == [[3], [3]]
    assert chat.create(**CHAT | {"messages": [*HELLO, messages[0], *HELLO], "max_tokens": 1}).choices


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, of completions
@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_of_several_prompts_gets_its_own_verdict(openai_client, stream):
    request = {"prompt": ["<think>", "<think>y", "<think>abc"], "n": 2, "temperature": 1, "seed": 3, "max_tokens": 6}
    options = ASK | {"thinking_token_budget": 4, "return_token_ids": True}
    reply = openai_client.completions.create(model="tiny", **request, stream=stream, extra_body=options)
    tokens, fields = collections.defaultdict(list), {}
    for choice in [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]:
        tokens[choice.index] += choice.token_ids or []
        if choice.finish_reason:
            fields[choice.index] = choice.markertrace

    closes = [[(close["index"], close["verdict"]) for close in fields[number]["closes"]] for number in range(6)]
    budget_runs_out = [4, 4, 3, 3, 1, 1]
    for number, due in enumerate(budget_runs_out):
        index = tokens[number].index(CLOSE)
        assert closes[number] == [(index, "forced" if index == due else "sampled")]
    assert closes[0] != closes[1] or closes[2] != closes[3], "The samples of one prompt must differ to show a mix-up."


def test_responses_whole_streamed_and_capped(openai_client):
    responses = openai_client.responses
    assert responses.create(**RESPONSES, max_output_tokens=5, extra_body=BUDGET_2).markertrace == FORCED_AT_3

    *_, last = responses.create(**RESPONSES, max_output_tokens=5, extra_body=BUDGET_2, stream=True)
    assert (last.type, last.response.markertrace) == ("response.incomplete", FORCED_AT_3)

    with responses.stream(**RESPONSES, extra_body=BUDGET_2) as stream:
        assert stream.get_final_response().markertrace == FORCED_AT_3 | {"findings": []}


def test_messages_whole_and_through_the_stream_helper(server):
    """This route's least budget is 1,024, so the prompt spends it."""
    http = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=http).messages
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "<think>" + "a" * 1024}],
        "max_tokens": 1025,
        "stop_sequences": ["A"],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "extra_body": ASK,
    }
    whole = messages.create(**request).markertrace
    assert (whole["forced_indices"], whole["findings"]) == ([0], ["budget_spent_by_prompt"])
    with messages.stream(**request) as stream:
        assert [event.markertrace for event in stream if event.type == "message_delta"] == [whole]


@pytest.mark.parametrize("stream", [False, True])
def test_hidden_reasoning_gives_verdicts_alone(openai_client, stream):
    options = {"extra_body": BUDGET_2 | {"include_reasoning": False}, "stream": stream}
    chat = openai_client.chat.completions.create(**CHAT, **options)
    response = openai_client.responses.create(**RESPONSES, max_output_tokens=5, **options)
    if stream:
        chat, response = list(chat)[-1], list(response)[-1].response
        assert chat.choices[0].delta.markertrace == HIDDEN
    assert [chat.choices[0].markertrace, response.markertrace] == [HIDDEN, HIDDEN]


def test_beam_search_is_unknown(server):
    body = ASK | {"prompt": "<think>", "max_tokens": 1, "use_beam_search": True}
    (choice,) = post(server, "/v1/completions", body).json()["choices"]
    assert (choice["markertrace"]["status"], choice["markertrace"]["reasons"]) == ("unknown", ["beam_search"])


@pytest.mark.slow
def test_every_route_of_the_oldest_release(tiny, tmp_path):
    """It takes no budget on the last two routes, so there the model closes by itself."""
    routes = {
        "/v1/chat/completions": (CHAT | BUDGET_2, [3]),
        "/v1/completions": (BUDGET_2 | {"prompt": ["<think>"] * 2, "max_tokens": 4, "temperature": 0}, [2]),
        "/v1/responses": (RESPONSES | ASK | {"max_output_tokens": 29}, []),
        "/v1/messages": (CHAT | ASK | {"max_tokens": 29}, []),
    }
    server = live_server(tiny, tmp_path, [], MARKERTRACE_LIVE="1")
    server.python = python_with("0.30.0")
    with server:
        for (path, (body, forced)), stream in itertools.product(routes.items(), (False, True)):
            text = post(server, path, body | {"stream": stream}).text
            field, _ = json.JSONDecoder().raw_decode(text.rpartition('"markertrace":')[2])
            assert (field["status"], field["forced_indices"], len(field["closes"])) == ("observed", forced, 1), text
        assert sum(sample.value for sample in scrape(server) if sample.name == "markertrace_closes_total") == 10


def test_the_first_scrape_has_every_series_at_zero(metrics_only):
    series = collections.defaultdict(set)
    for sample in metrics_only.first_scrape:
        assert (sample.labels.pop("model_name"), sample.value) == ("tiny", 0)
        series[sample.name].update(sample.labels.values())
    assert series["markertrace_closes_total"] == {"forced", "sampled", "unknown"}
    assert series["markertrace_outputs_total"] == {"observed", "unknown"}
    assert series["markertrace_findings_total"] == set(CODES)
    counts = {"markertrace_dropped_total", "markertrace_reasoning_tokens_count", "markertrace_budget_used_ratio_count"}
    assert counts <= set(series)
    alerts = (ROOT / "examples" / "prometheus" / "alerts.yml").read_text()
    assert set(re.findall(r"markertrace_\w+", alerts)) <= set(series)


def as_sent(response):
    """A response's bytes, less the times and the random ids that differ between any two."""
    body = re.sub(rb'("created(?:_at)?":|"completed_at":)\d+', rb"\1", response.content)
    body = re.sub(rb'("(?:item_)?id":"(?!chatcmpl|cmpl)|"signature":")[^"]*', rb"\1", body)
    left_out = ("date", "vary")  # the second is gzip's
    return response.status_code, [header for header in response.headers.items() if header[0] not in left_out], body


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"max_tokens": 1}),
        ("/v1/chat/completions", CHAT | {"max_tokens": -1}),
        ("/v1/completions", {"prompt": "<think>", "max_tokens": 1, "temperature": 0, "logprobs": 1}),
        ("/v1/responses", RESPONSES | {"max_output_tokens": 1}),
        ("/v1/messages", CHAT | {"max_tokens": 1}),
    ],
    ids=["chat", "refused", "completions", "responses", "messages"],
)
def test_no_byte_changes_without_an_opt_in_or_where_no_client_may_ask(server, metrics_only, path, body, stream):
    """One token each, since vLLM merges a stream's chunks when it is behind."""
    body = body | {"stream": stream}
    unasked, not_allowed = post(server, path, body), post(metrics_only, path, body | ASK)
    assert unasked.is_success == (body.get("max_tokens") != -1)
    assert as_sent(unasked) == as_sent(not_allowed)


@contextlib.contextmanager
def prometheus(server, folder):
    """Runs the example's configuration against this server, and gives a function that evaluates a query."""
    require("prometheus")
    example = ROOT / "examples" / "prometheus"
    text = (example / "prometheus.yml").read_text().replace("alerts.yml", str(example / "alerts.yml"))
    (folder / "prometheus.yml").write_text(text.replace(":8000", f":{server.port}").replace("15s", "1s"))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        address,
    ]

    def query(expression):
        with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):  # while it starts
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False).json()
            return {"".join(row["metric"].values()): float(row["value"][1]) for row in reply["data"]["result"]}
        return {}

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


def outputs_by_process(server):
    """Each API server counts in a file of its own."""
    counts = collections.Counter()
    for path in server.log.parent.glob("counter_*.db"):
        families = [family for family in MultiProcessCollector.merge([path]) if family.name == "markertrace_outputs"]
        counts[path] = sum(sample.value for family in families for sample in family.samples)
    return counts


def test_prometheus_has_the_totals_of_the_receipt(metrics_only, tmp_path):
    client = Client(metrics_only)
    client.http.headers["Connection"] = "close"
    requests = [{"budget": budget, "max_tokens": 5} for budget in (0, 1, 2, 2, None)]
    requests += [{"budget": 8, "path": "/v1/completions", "prompt": "<think>wxy", "max_tokens": 3}] * 3

    def totals():
        return {
            "outputs": query("sum by (status) (markertrace_outputs_total)"),
            "closes": query("sum by (verdict) (markertrace_closes_total)"),
            "findings": query("sum by (code) (markertrace_findings_total)"),
            "lengths": query("sum(markertrace_reasoning_tokens_sum)"),
        }

    def has_scraped(outputs):
        return sum(query("sum(markertrace_outputs_total)").values()) == outputs and query("up")

    with prometheus(metrics_only, tmp_path) as query:
        earlier = outputs_by_process(metrics_only).total()
        client.wait_for(lambda: has_scraped(earlier))
        before, by_process = totals(), outputs_by_process(metrics_only)
        replies = []
        while len(outputs_by_process(metrics_only) - by_process) < 2:
            assert len(replies) < 80, "One API server took every request."
            replies += client.ask_all(requests, at_once=8)
        client.wait_for(lambda: has_scraped(earlier + len(replies)))
        counted = {name: collections.Counter(now) - collections.Counter(before[name]) for name, now in totals().items()}

    receipt = client.receipt(*replies)
    summary = receipt["summary"]
    summary["findings"].pop(POST_STOP_TAIL, None)  # those tokens never reach the front end
    assert receipt["status"] == "reconciled"
    assert counted["outputs"] == {"observed": summary["requests"]["reconciled"]}
    assert counted["closes"] == {verdict: summary["closes"][verdict] for verdict in ("forced", "sampled")}
    assert counted["findings"] == summary["findings"] != {}
    assert counted["lengths"] == {"": sum(entry["reasoning_tokens"] for entry in receipt["requests"])}
