"""The page says what each answer rests on, from the server's record down to no trace at all."""

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from tests.analyzer.test_no_trace import BUDGET, receipt_of, with_ids, with_text
from tests.report.pages import requests, tokenizer
from tests.traces import compact, traced

FORCED = "r r X! a $"
RECORDED = {"suffix": "0a1b2c3d", "time": 1_800_000_000}


def test_a_request_has_its_time_and_whose_response_it_was_checked_against(page_of):
    evidence = traced(FORCED, **RECORDED)
    assert page_of(evidence.receipt()).one("provenance").endswith("Checked against the client's response.")
    page = page_of(evidence.receipt(responses=None))
    assert page.one("h1") == "The budget forced the close"
    assert page.one("provenance").startswith("Traced at 2027-01-15T08:00:00Z. Checked")
    assert "the server's own record" in page.one("provenance")


def test_a_stop_string_rests_on_the_word_of_whoever_saw_it(page_of):
    page = page_of(traced("r r X! a a", stop_string_after=4, **RECORDED).receipt(responses=None))
    assert "It ended by stop string, on the server's word." in page.one("body", "div")


def test_a_missing_server_record_is_no_unknown_and_no_trouble(page_of):
    assert (
        page_of(traced(FORCED).receipt(responses=None)).one("reason").startswith("Why not reconciled no_server_record")
    )
    page = page_of(requests(FORCED, FORCED).receipt(responses=None))
    assert page.all("flag") == []
    assert "no fault was found. no_server_record (why not reconciled) 2" in page.one("codes")


def test_one_request_in_flight_does_not_make_the_others_unchecked(page_of):
    page = page_of(requests((FORCED, RECORDED), (FORCED, RECORDED), "r X a $").receipt(responses=None))
    assert page.one("h1") == "Not all reconciled: the budget forced 2 of 3 closes"
    assert page.one("detail").endswith("2 of 3 requests are reconciled.")
    assert "2 requests checked against the server's own record" in page.one("verdict")
    assert page.all("caution") == ["not reconciled"]


def test_a_failed_request_shows_what_the_workers_made_and_no_invented_end(page_of):
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {}}]}
    stream = b"data: %s\n\ndata: %s\n\n" % (compact(chunk), compact({"error": {"message": "died", "code": 500}}))
    page = page_of(traced("r r X! a", max_tokens=50).receipt(responses=InMemory("stream", stream)))
    assert page.one("h1") == "Not reconciled. By the trace alone: the budget forced the close"
    assert page.one("reason").startswith("The request failed request_failed")
    assert page.one("gap") == "no end was seen"


def test_a_log_of_markers_only_shows_no_id_step_or_logit_that_it_lacks(page_of, tmp_path):
    receipt = traced(FORCED, masked=True, **RECORDED).receipt(responses=None)
    for page in (page_of(receipt), page_of(receipt, tokenizer(tmp_path))):
        assert page.all("t", "reasoning")[:2] == ["\u00b7", "\u00b7"]
        assert "the log does not hold" in page.one("legend")
        assert page.one("stores").startswith("RowIndexTokenStore Probability before 0 2")
        assert [word for word in ("None", "token -1", "Logit", "Steps on", "lacks some") if word in page.html] == []
        assert "Its log has markers only." in page.one("inputs")


def test_with_no_trace_a_hint_is_shown_and_not_counted(page_of):
    page = page_of(receipt_of(with_ids("r r X $"), BUDGET, family="qwen3"))
    assert (page.one("h1"), page.one("detail")) == ("Unknown: there is no trace", "2 reasoning tokens, budget 2")
    assert page.one("p", "close") == "Close at index 2: unknown. Hint only: consistent with forced."
    assert page.kinds_in("strip") == ["reasoning", "reasoning", "budget", "unknown", "finding", "ending", "stop"]
    assert page.one("notice", "finding").startswith("Finding empty_answer at index 3")
    assert page.all("note")[-1].startswith("For proof")
    assert "Logs" not in page.one("inputs") and "No rank recorded" not in page.html


def test_with_no_trace_an_unknown_budget_is_not_called_none(page_of):
    responses = [with_text(reasoning="Hm.", usage=(3, 2)), with_text(content="Yes.")]
    page = page_of(analyze(responses=InMemory("responses", compact(responses))).document())
    assert page.all("measures") == ["2 reasoning tokens", ""]
    assert "Findings in 1 request" in page.one("verdict")
    assert "2 requests left out" in page.one("lengths")
