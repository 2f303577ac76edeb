"""Traced servers on the V1 runner, and the faults of its budget on released code.

A server is slow to start, so each class has one and asks it many things. In a spelled reply, [ and ] are the markers,
$ is the stop token, and * follows a forced token.
"""

import json
import subprocess

import pytest

from markertrace.analyzers.findings.finding import REPORT_IT
from markertrace.rehearsal.model import write_model
from markertrace.rehearsal.server import CpuServer
from tests.patches.trees import markertrace, whole_copy
from tests.releases.environments import python_with, release_environment, site_packages
from tests.releases.v1_servers import (
    MTP,
    NGRAM,
    PREFILL_CHUNK,
    THINK,
    assert_reconciled,
    budget_faults,
    mixed_requests,
    serving,
    tokens_of,
)
from tests.server.client import LIVE

pytestmark = pytest.mark.server

ASYNC = ["--async-scheduling"]
PHRASE = ["--reasoning-config", json.dumps({"reasoning_start_str": THINK, "reasoning_end_str": "#</think>"})]

# The requests that bring out each fault. Those in one list share a batch.
AFTER_FORCED_CLOSE = [{"text": THINK, "budget": 2, "ignore_eos": True, "max_tokens": 18}]
AFTER_NATURAL_CLOSE = [{"text": THINK + "x", "budget": 6, "ignore_eos": True, "max_tokens": 22}]
CLOSES_BY_ITSELF = [{"text": THINK + "x", "budget": 6}]
#: The first is still a prefill when the second decodes, so the runner swaps their rows.
SWAPPED = [{"text": "." * 6 * PREFILL_CHUNK + "!", "max_tokens": 12}, {"text": THINK, "budget": 8, "max_tokens": 10}]
#: The second outlasts the first, so the swap is the only move that the first makes.
SWAPPED_ONLY = [SWAPPED[0], SWAPPED[1] | {"ignore_eos": True, "max_tokens": 100}]
#: Nothing swaps. The first ends on its forced close, and the second moves into its row.
VACATED = SWAPPED[::-1]
#: No token repeats in either, so n-gram has no drafts for them.
NO_PROPOSAL = [{"text": "A", "max_tokens": 6}, {"text": THINK, "budget": 3, "max_tokens": 8}]
#: What those two get on a stock release.
MISPLACED = [
    ("BCD]*]*]*", ("force_not_due", "store_on_first_row")),
    ("abcdef]*A", ("budget_not_applied", "store_on_first_row")),
]
#: A step of prefills has no drafts, and the second's budget is spent in it.
PREFILLS_ONLY = [{"text": "A", "max_tokens": 3}, {"text": THINK, "budget": 0, "max_tokens": 3}]


def outcome(client, requests):
    """Each reply as it is spelled, and its findings about the budget. Whatever the fault, the verdicts are right."""
    replies = client.ask_together(*requests)
    entries = assert_reconciled(client, replies)
    return [(client.spell(reply), *budget_faults(entry)) for reply, entry in zip(replies, entries, strict=True)]


class TracedServer:
    """What every server has to show. A subclass says how it is started."""

    version: str
    flags = ()
    ranks = 1
    settings = LIVE
    least_forced = 10

    @classmethod
    def start(cls, folder, **options):
        flags = [*cls.flags, "--tensor-parallel-size", str(cls.ranks)]
        return serving(cls.version, folder, flags, **options)

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        with cls.start(tmp_path_factory.mktemp("traced"), env=cls.settings) as client:
            yield client

    @pytest.fixture(scope="class")
    @classmethod
    def mixed(cls, client):
        return client.ask_together(*mixed_requests())

    def test_mixed_requests_reconcile_and_agree_with_vllms_own_logits(self, client, mixed):
        entries = assert_reconciled(client, mixed)
        verdicts = [close["verdict"] for entry in entries for close in entry["closes"]]
        assert verdicts.count("forced") >= self.least_forced
        assert verdicts.count("sampled") >= 3
        assert {len(entry["output"]["ranks"]) for entry in entries} == {self.ranks}

    def test_the_header_names_the_release_and_the_runner(self, client, mixed):
        for header in client.headers():
            assert (header["vllm"], header["runner"], header["unlisted"]) == (self.version, "v1", False)
            assert self.version in header["releases"]
            assert header["selftest"]["gates"]["marker"] == "passed"

    def test_the_live_verdict_is_the_analyzers(self, client):
        replies = client.ask_together(*NO_PROPOSAL, *SWAPPED, *CLOSES_BY_ITSELF)
        for reply, entry in zip(replies, assert_reconciled(client, replies), strict=True):
            live = reply.live_verdict()
            assert (live["status"], live["forced_indices"]) == ("observed", reply.witnessed())
            assert [close["verdict"] for close in live["closes"]] == [close["verdict"] for close in entry["closes"]]
            assert {code for code, _ in budget_faults(entry)} <= set(live["findings"])


class WithAnUntracedTwin:
    """List it as the last base. Its test then runs first, and the twin has stopped before the traced server starts."""

    @pytest.fixture(scope="class")
    @classmethod
    def untraced_tokens(cls, tmp_path_factory):
        with cls.start(tmp_path_factory.mktemp("untraced"), traced=False) as untraced:
            replies = untraced.ask_together(*mixed_requests())
        assert not untraced.records()
        return tokens_of(replies)

    def test_the_tokens_are_the_same_with_tracing_off(self, untraced_tokens, mixed):
        assert tokens_of(mixed) == untraced_tokens


class TestNgramOn024(TracedServer):
    """The one that `make test` runs, as it has three of the faults."""

    version, flags = "0.24.0", NGRAM

    def test_one_requests_budget_closes_anothers_reply(self, client):
        assert outcome(client, NO_PROPOSAL) == MISPLACED

    def test_the_server_warned_of_that_and_the_findings_name_the_patch(self, client):
        assert len(client.warnings()) == 1
        for entry in client.receipt(*client.ask_together(*NO_PROPOSAL))["requests"]:
            advice = [finding["next_step"] for finding in entry["findings"]]
            assert any("Apply the budget-row patch" in step for step in advice)
            assert REPORT_IT not in advice

    def test_reasoning_that_opens_again_has_no_budget(self, client):
        assert outcome(client, AFTER_FORCED_CLOSE) == [
            ("ab]*ABCDEFGH$[abcde", ("budget_not_applied", "reopened_after_forced_close"))
        ]

    def test_nor_has_it_after_the_models_own_close(self, client):
        assert outcome(client, AFTER_NATURAL_CLOSE) == [
            ("yz]ABCDEFGH$[abcdefghi", ("budget_not_applied", "reopened_after_natural_close"))
        ]

    def test_a_preempted_request_reconciles(self, client):
        assert_reconciled(client, [client.ask_and_preempt(20)])


@pytest.mark.slow
class TestNoDraftsOn024(TracedServer, WithAnUntracedTwin):
    version, flags = "0.24.0", ASYNC

    def test_a_preempted_request_reconciles(self, client):
        assert_reconciled(client, [client.ask_and_preempt(20)])

    def test_a_swap_leaves_a_budget_on_a_request_that_has_none(self, client):
        (text, finding), _ = outcome(client, SWAPPED_ONLY)
        assert "]*" in text
        assert finding == ("force_not_due", "state_on_swapped_row")

    def test_a_server_with_no_drafts_does_not_warn(self, client):
        assert not client.warnings()


@pytest.mark.slow
class TestNgramOn024WithBudgetRow(TracedServer):
    """It logs markers only."""

    version, flags = "0.24.0", NGRAM

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        folder, python = tmp_path_factory.mktemp("patched"), python_with(cls.version)
        site = whole_copy(site_packages(python), folder / "site")
        assert "budget-row: applied" in markertrace("patch", "apply", "budget-row", "--site-packages", site)
        with cls.start(folder, env=LIVE | {"MARKERTRACE_TOKENS": "markers"}, site=site, python=python) as client:
            yield client

    def test_each_store_lands_on_its_own_request(self, client, mixed):
        assert outcome(client, NO_PROPOSAL) == [("BCDEFG",), ("abc]*ABCD",)]
        assert outcome(client, PREFILLS_ONLY) == [("BCD",), ("]*AB",)]
        assert not client.warnings()

    def test_the_log_has_no_token_of_the_text(self, client, mixed):
        assert {record.kind for record in client.records(mixed[0].id)} <= {"request", "stores", "marks", "end"}
        assert {header["tokens"] for header in client.headers()} == {"markers"}


@pytest.mark.slow
class TestMtpOn026(TracedServer, WithAnUntracedTwin):
    version, flags = "0.26.0", (*MTP, *ASYNC)

    def test_a_step_of_prefills_misplaces_a_store(self, client):
        first, second = outcome(client, PREFILLS_ONLY)
        assert first == ("]*AB", ("force_not_due", "store_on_first_row"))
        assert second[1] == ("budget_not_applied", "store_on_first_row")
        assert len(client.warnings()) == 1

    def test_reasoning_that_opens_again_has_its_budget(self, client):
        assert outcome(client, AFTER_FORCED_CLOSE) == [("ab]*ABCDEFGH$[ab]*AB",)]
        assert outcome(client, AFTER_NATURAL_CLOSE) == [("yz]ABCDEFGH$[abcdef]*AB",)]

    def test_tokens_that_a_preemption_loses_make_the_request_unknown(self, client):
        reply = client.ask_and_preempt(None)
        whole = client.ask(text=THINK, max_tokens=len(reply.tokens()), ignore_eos=True)
        assert reply.tokens() != whole.tokens()
        entry = client.entry(reply)
        assert [reason["code"] for reason in entry["reasons"]] == ["sequence_mismatch"]
        assert {close["verdict"] for close in entry["closes"]} == {"unknown"}


@pytest.mark.slow
class TestNgramOn031(TracedServer, WithAnUntracedTwin):
    """The last release that misplaces a store."""

    version, flags = "0.31.0", NGRAM
    settings = LIVE | {"MARKERTRACE_WAIVE": "sampling"}  # it has the split top-p fault too
    least_forced = 5  # as that fault loses the forces of requests with top-p

    def test_one_requests_budget_closes_anothers_reply(self, client):
        assert outcome(client, NO_PROPOSAL) == MISPLACED
        assert len(client.warnings()) == 1


@pytest.mark.slow
class TestNgramOn033(TracedServer):
    """Its budget still counts rows wrongly, but its runner no longer takes the path where that shows."""

    version, flags = "0.33.0", NGRAM

    def test_each_store_lands_on_its_own_request(self, client):
        assert outcome(client, NO_PROPOSAL) == [("BCDEFG",), ("abc]*ABCD",)]
        assert not client.warnings()

    def test_a_close_that_is_due_at_once_comes_late_after_a_chunked_prefill(self, client):
        request = {"text": "." * 2 * PREFILL_CHUNK + THINK, "budget": 0, "max_tokens": 3}
        _, late = outcome(client, [NO_PROPOSAL[0], request])  # a request that is alone is not chunked
        assert late == ("a]*A", ("budget_not_applied", "late_after_chunked_prefill"))


@pytest.mark.slow
class TestMtpOnTwoRanksOn033(TracedServer, WithAnUntracedTwin):
    """It forces a phrase before the close."""

    version, flags, ranks = "0.33.0", (*MTP, *ASYNC, *PHRASE), 2

    def test_the_phrase_is_forced_into_an_answer(self, client):
        assert outcome(client, CLOSES_BY_ITSELF) == [
            ("yz]AB#*]*ABCDEFGH$", ("force_not_due", "phrase_after_natural_close"))
        ]

    def test_stores_stay_on_their_own_request(self, client):
        assert outcome(client, PREFILLS_ONLY) == [("BCD",), ("#*]*A",)]
        assert outcome(client, SWAPPED_ONLY)[0] == ("!" * 12,)
        assert not client.warnings()

    def test_a_request_takes_on_the_budget_of_one_whose_row_it_moves_into(self, client):
        assert outcome(client, VACATED) == [
            ("abcdefgh#*]*",),
            ("]*AB" * 4, ("force_not_due", "state_on_vacated_row")),
        ]

    def test_a_preempted_request_reconciles(self, client):
        assert_reconciled(client, [client.ask_and_preempt(20)])


@pytest.mark.slow
def test_the_loss_mask_of_an_offline_engine_on_024(tmp_path):
    python, env = python_with("0.24.0"), release_environment("0.24.0")
    tiny = write_model(tmp_path / "model")
    environment = CpuServer(tiny, tmp_path, v1_runner=True, env=env).environment()
    command = [python, "-m", "tests.releases.v1_offline", tiny]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    assert "failed (" not in done.stdout + done.stderr
