"""A study reads a receipt or a bundle, and ties a bundle's entries to their requests."""

import shutil
from pathlib import Path

import pytest

from markertrace.errors import MarkertraceError, Refused
from markertrace.studies.sources import open_source

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples/demo"
RELEASED = ROOT / "tests/released/4df48d5/bundles"


def test_a_bundle_gives_each_entry_its_request_its_response_and_its_answer():
    requests = list(open_source(DEMO).requests())

    assert [each.exchange.name for each in requests] == ["budget-5", "budget-40", "budget-26"]
    assert [each.exchange.request_body()["thinking_token_budget"] for each in requests] == [5, 40, 26]
    assert [each.entry.budget for each in requests] == [5, 40, 26]
    assert [len(each.response().tokens) for each in requests] == [16, 37, 37]
    assert [each.right_answer for each in requests] == [True, True, True]


def test_a_receipt_gives_the_entries_alone():
    source = open_source(DEMO / "receipts/receipt.json")

    assert [server.vllm for server in source.head.servers] == ["0.35.0"]
    found = [(each.entry.budget, each.exchange, each.response(), each.right_answer) for each in source.requests()]
    assert found == [(budget, None, None, None) for budget in (5, 40, 26)]


@pytest.mark.parametrize(
    ("bundle", "names"), [("failed", ["roomy"]), ("old-format", ["twice"]), ("published", ["roomy", "tight"])]
)
def test_a_released_bundle_gives_each_request_once(bundle, names):
    assert [each.exchange.name for each in open_source(RELEASED / bundle).requests()] == names


def test_a_failed_request_is_counted_though_it_has_no_entry():
    assert [open_source(path).count_not_judged() for path in (RELEASED / "failed", DEMO)] == [1, 0]


def test_a_changed_bundle_is_refused(tmp_path):
    copy = shutil.copytree(DEMO, tmp_path / "demo")
    (copy / "run.json").write_text("{}")

    with pytest.raises(Refused, match=r"changed: run\.json"):
        open_source(copy)


def test_a_bundle_with_no_receipt_says_so():
    with pytest.raises(MarkertraceError, match="has no receipt of its own"):
        open_source(RELEASED / "qualified")
