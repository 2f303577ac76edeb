"""What `markertrace budget` predicts, against what a real server then does."""

import json

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from markertrace.studies.budget.sample import gather
from tests.patches.trees import markertrace
from tests.server.client import WITNESS, Client

pytestmark = [pytest.mark.server, pytest.mark.slow]
COMPLETIONS = "/v1/completions"
#: The cap leaves room for the whole answer only after short reasoning.
SWEEP = """
schema = "markertrace-plan/1"
name = "budgets"
question = "Which budget leaves room for the answer?"
rules = "stop-aware/2"
constants = { max_tokens = 14, temperature = 1 }
sweep = { thinking_token_budget = [2, 6, 10], seeds = 8 }
gates = { selftest = "any" }
limits = { requests = 24, concurrency = 8, request_s = 600, window_s = 1800 }
cases = [{ name = "letters", prompt = "Think, then answer.", answer = "ABCDEFGH" }]
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    env = {"MARKERTRACE_WAIVE": "sampling"}
    with CpuServer(write_model(folder / "tiny"), folder / "server.log", flags=WITNESS, env=env) as server:
        yield Client(server)


def save_rows(client, replies, path):
    client.settle()
    path.write_bytes(b"".join(analyze(logs=client.trace, ids=[reply.id for reply in replies]).rows()))
    return path


def estimates(*inputs, at):
    return json.loads(markertrace("budget", *inputs, "--json", "--at", *at))["estimates"]


def was_forced(reply):
    """By vLLM's own account, and not the tracer's."""
    return bool(reply.witnessed())


def test_two_budgets_predict_a_third(client, tmp_path):
    def run(budget, seeds, stop="A"):
        common = {"budget": budget, "temperature": 1, "logprobs": True, "stop": [stop]}
        return client.ask_all([common | {"seed": seed} for seed in seeds], at_once=8)

    tight = save_rows(client, run(3, range(40)), tmp_path / "tight.jsonl")
    cut_in_reasoning = run(12, range(90, 100), stop="d")
    roomy = save_rows(client, run(12, range(40, 90)) + cut_in_reasoning, tmp_path / "roomy.jsonl")
    third = run(7, range(100, 200))
    given = sum(map(was_forced, third)) / len(third)

    between, past = estimates(tight, roomy, at=[7, 13])

    assert between["low"] <= given <= between["high"]
    assert between["high"] - between["low"] < 0.3
    assert past == {"budget": 13, "forced_share": None, "low": None, "high": None}


@pytest.mark.parametrize(
    ("fields", "last_that_forces"),
    [
        pytest.param({"logprobs": True}, 26, id="the model opens"),
        pytest.param({"path": COMPLETIONS, "prompt": "<think>tuvw", "logprobs": 0}, 7, id="the prompt holds four"),
        pytest.param(
            {"path": COMPLETIONS, "prompt": "<think>", "logprobs": 0, "stop_token_ids": [67]},
            3,
            id="a stop token ends the reasoning",
        ),
    ],
)
def test_the_estimate_drops_at_the_very_budget_where_vllm_stops_forcing(client, tmp_path, fields, last_that_forces):
    budgets = [last_that_forces, last_that_forces + 1]
    free, *limited = client.ask_all([{"budget": budget, "stop": ["A"]} | fields for budget in (None, *budgets)])

    estimated = estimates(save_rows(client, [free], tmp_path / "rows.jsonl"), at=budgets)

    assert [was_forced(reply) for reply in limited] == [True, False]
    assert [each["forced_share"] for each in estimated] == [1, 0]


def test_a_sweep_gives_right_answers_by_budget_and_each_seed_once(client, tmp_path):
    plan, bundle, page = tmp_path / "sweep.toml", tmp_path / "bundle", tmp_path / "page.html"
    plan.write_text(SWEEP)
    markertrace("run", plan, "--out", bundle, "--endpoint", client.server.url, "--logs", client.trace)

    markertrace("budget", bundle, "--output", page)

    sample = gather([bundle])
    tight, _, roomy = sample.accuracy
    assert [(each.budget, each.right.total) for each in sample.accuracy] == [(2, 8), (6, 8), (10, 8)]
    assert tight.right.count > roomy.right.count
    assert (len(sample.needs), sample.same_draw) == (8, 16)
    assert page.read_text().count('<circle class="dot"') == 3
    # Each seed did reason alike under every budget, or the roomiest could not tell exactly what the others forced.
    rows = [record.row for record in sample.inputs[0].records]
    forced = [sum(bool(row.forced_indices) for row in rows if row.budget == budget) / 8 for budget in (2, 6)]
    assert [each["forced_share"] for each in estimates(bundle, at=[2, 6])] == pytest.approx(forced)
