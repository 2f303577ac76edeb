import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markertrace.analyzers.analysis import analyze
from markertrace.report import lengths
from markertrace.report.answers import probability, share
from markertrace.report.page import MAX_REQUESTS
from markertrace.report.token_text import TokenText
from markertrace.report.windows import windows
from tests.report.pages import requests, tokenizer
from tests.traces import traced

FORCED, SAMPLED = "r r X! a $", "r X a $"
UNOBSERVED = (FORCED, {"quiet": "B"})


@pytest.mark.parametrize(
    ("outputs", "headline"),
    [
        ([FORCED], "The budget forced the close"),
        ([SAMPLED], "The model sampled the close"),
        (["r"], "The output has no close"),
        ([UNOBSERVED], "Unknown: the evidence gives no verdict"),
        (["r r X! r X a $"], "The budget forced 1 of 2 closes"),
        ([FORCED, SAMPLED, SAMPLED], "The budget forced 1 of 3 closes"),
        ([FORCED, FORCED], "The budget forced both closes"),
        ([SAMPLED] * 3, "The model sampled all 3 closes"),
        ([FORCED, "r"], "The budget forced the only close"),
        (["r", "r"], "No output has a close"),
        ([FORCED, UNOBSERVED], "Unknown for 1 of 2 requests"),
    ],
)
def test_the_answer_comes_first(page_of, outputs, headline):
    assert page_of(requests(*outputs).receipt()).one("h1") == headline


def test_a_trace_alone_is_marked_in_the_headline_and_on_each_request(page_of):
    page = page_of(requests(FORCED, SAMPLED).receipt(responses=None))
    assert page.one("h1") == "Not reconciled. By the trace alone: the budget forced 1 of 2 closes"
    assert "not checked against a response" in page.one("verdict")
    assert page.all("caution") == ["not reconciled"] * 2


def unfinished(output, tokens, **details):
    """A receipt from the logs alone, whose first request has records on every rank for only so many tokens."""
    receipt = requests(*output, **details).receipt(responses=None)
    reason = {"code": "incomplete_trace", "message": "its records stop early."}
    receipt["requests"][0] |= {
        "tokens": tokens,
        "reasons": [reason],
        "ended": None,
        "tail": None,
        "forced_indices": None,
    }
    return receipt


def test_an_unfinished_request_keeps_its_forced_tokens_and_has_no_ending(page_of):
    page = page_of(unfinished(["r r p! X! a a $"], 5, forced_end="p X"))
    assert page.one("h1") == "Not reconciled. By the trace alone: the budget forced the close"
    assert page.kinds_in("strip") == ["reasoning", "reasoning", "budget", "forced", "forced", "answer", "gap"]
    assert page.one("reason").startswith("Unfinished incomplete_trace")
    assert "so far" in page.one("measures")


def test_an_unfinished_request_is_not_said_to_have_no_close(page_of):
    assert page_of(unfinished(["r"], 1)).one("h1").endswith("no close came before the records stop")
    page = page_of(unfinished(["r", FORCED], 1))
    assert page.one("shares").endswith("forced 50% 1 sampled 0% 0 unknown 50% 1")
    assert "1 request stop before the end" in page.one("verdict")
    assert "1 request left out" in page.one("lengths")


def test_forced_tokens_are_marked_without_forced_indices(page_of):
    receipt = traced("r r p! X! $", forced_end="p X").receipt(responses=None)
    receipt["requests"][0]["forced_indices"] = None
    assert page_of(receipt).kinds_in("strip")[3:] == ["forced", "forced", "finding", "ending", "stop"]


@pytest.mark.parametrize("options", [{}, {"responses": None}])
def test_a_log_with_no_trace_says_why_once(page_of, tmp_path, options):
    (tmp_path / "plain.log").write_text("INFO started\n")
    page = page_of(traced(FORCED).receipt(logs=[tmp_path / "plain.log"], **options))
    assert page.one("h1").startswith("Unknown")
    assert "no_trace" in page.one("reason")
    assert "MARKERTRACE=1" in page.one("verdict")


def test_a_reason_of_the_whole_receipt_outranks_its_requests(page_of):
    receipt = traced(FORCED).receipt() | {"status": "unknown", "reasons": [{"code": "past_limit", "message": "cut"}]}
    assert page_of(receipt).one("h1").startswith("Unknown")


@pytest.mark.parametrize(
    ("output", "details", "kinds"),
    [
        ("r r X! a $ a X!", {}, "reasoning reasoning budget forced answer ending stop tail tail-store"),
        ("O r X a $", {"prompt": "a"}, "reasoning reasoning sampled answer ending stop"),
        ("r r p! X! $", {"forced_end": "p X"}, "reasoning reasoning budget forced forced finding ending stop"),
        ("r r 0! $", {}, "reasoning reasoning budget finding lost finding finding ending stop"),
        (
            "r x1 x2! $",
            dict.fromkeys(("forced_end", "natural_end"), "x1 x2"),
            "reasoning sampled budget forced finding ending stop",
        ),
    ],
)
def test_the_strip_gives_each_token_its_origin(page_of, output, details, kinds):
    assert page_of(traced(output, **details).receipt()).kinds_in("strip") == kinds.split()


def test_nothing_in_an_unknown_request_is_drawn_as_forced(page_of):
    page = page_of(traced("r r p! X! $ a", forced_end="p X").receipt(rules="exact"))
    assert page.kinds_in("strip")[3:5] == ["unjudged", "unknown"]
    assert not page.all("t", "forced")
    assert "sequence_mismatch" in page.one("verdict")


def test_disagreeing_ranks_show_each_view_and_no_tokens(page_of):
    evidence = traced(FORCED).edited(lambda commit: commit.update(seen="S" * 2), kind="commit", rank=1, piece=1)
    page = page_of(evidence.receipt())
    assert "ranks_disagree" in page.one("reason")
    assert "rank 1 committed token 1 and saw no budget in the batch" in page.one("reason")
    assert not page.all("strip")


def test_a_finding_has_its_index_evidence_and_next_step_beside_the_answer(page_of):
    receipt = traced("r r X! r r X a $").receipt()
    (finding,) = receipt["requests"][0]["findings"]
    answer = page_of(receipt).one("verdict")
    for part in ("repeated_close at index 5", finding["message"], finding["next_step"], '"earlier_close": 2'):
        assert part in answer


def test_without_step_detail_the_steps_with_stores_are_shown(page_of):
    def with_drafts(stores):
        (store,) = stores
        store[2:4] = 1, 2  # its row, and how many rows the step kept
        stores.append([store[0], store[1] + 1, 2, *store[3:]])

    page = page_of(traced(FORCED).edited(with_drafts, kind="stores").receipt())
    assert page.kinds_in("steps") == ["step", "unrecorded", "kept", "thrown"]
    assert "MARKERTRACE_DETAIL=steps" in page.one("lane")
    assert "probability of 0.25" in page.one("close")


def test_ranks_that_differ_are_shown_apart(page_of):
    def likelier(stores):
        stores[0][6] = 0.5

    page = page_of(traced(FORCED, ranks=3).edited(likelier, kind="stores", rank=1).receipt())
    assert [title for title in page.all("h3") if "Steps" in title] == [
        "Steps on ranks 0, 2 (identical)",
        "Steps on rank 1",
    ]
    assert page.all("gauge") == ["0.25", "0.5"]


def test_the_input_hashes_are_shown(page_of, tmp_path):
    evidence = traced(FORCED)
    inputs = page_of(evidence.receipt()).one("inputs")
    for content in (evidence.log, evidence.write(tmp_path)[1].read_bytes(), (tmp_path / "receipt.json").read_bytes()):
        assert hashlib.sha256(content).hexdigest() in inputs


def test_the_real_gpu_evidence(page_of, evidence):
    receipt = analyze(
        logs=[evidence / "serving-worker-traces.log"],
        startup_logs=[evidence / "startup-receipts.log"],
        responses=[evidence / "response.json"],
        rules="stop-aware",
    )
    page = page_of(receipt.document())
    assert page.one("h1") == "The budget forced the close"
    assert "re-analysis" in page.one("note")
    assert page.kinds_in("strip") == ["reasoning"] * 64 + ["budget", "forced"] + ["answer"] * 9 + [
        "ending",
        "stop",
        "tail",
    ]
    assert [row for row in page.kinds_in("steps") if row in ("kept", "thrown")] == ["thrown"] * 3 + ["kept"] + [
        "thrown"
    ] * 3


def test_a_tokenizer_shows_text(page_of, tmp_path):
    page = page_of(traced(FORCED).receipt(), tokenizer(tmp_path, r="so\n", X="</think>"))
    assert page.one("strip").startswith("so↵so↵budget 2</think>")
    assert not page.all("note")


def test_another_models_tokenizer_is_called_out(page_of, tmp_path):
    receipt = traced(FORCED).receipt()
    receipt["requests"][0]["output"]["token_ids"][0] = 1 << 40
    page = page_of(receipt, tokenizer(tmp_path))
    assert page.one("strip").startswith(f"#{1 << 40}r")
    assert "another model's" in page.one("note")


def test_a_character_of_several_tokens_is_put_together(tmp_path):
    from tokenizers import Tokenizer, decoders, models

    bytewise = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    bytewise.decoder = decoders.ByteFallback()
    bytewise.save(str(tmp_path / "tokenizer.json"))
    assert TokenText(str(tmp_path)).each([*"a思".encode(), 0xE6, *b"b"]) == ["a", "…", "…", "思", "\ufffd", "b"]


def test_many_requests_open_on_a_summary_and_a_rare_fault_keeps_its_place(page_of):
    page = page_of(requests(*["r r X! X! a $"] * 210, *[SAMPLED] * 89, UNOBSERVED).receipt())
    assert page.one("shares").endswith("forced 70% 210 sampled 30% 89 unknown <1% 1")
    assert "repeated_close 210" in page.one("codes")
    cards = page.all("summary")
    assert len(cards) == MAX_REQUESTS
    assert any("chatcmpl-300" in card for card in cards)
    assert cards[-1].startswith("sampled")
    assert f"Showing {MAX_REQUESTS} of 300" in page.one("main")


def test_a_long_request_keeps_its_close_and_says_what_is_left_out(page_of):
    page = page_of(traced("r " * 99_000 + "X! " + "a " * 998 + "$", budget=99_000).receipt())
    kinds, gaps = page.kinds_in("strip"), page.all("gap")
    assert {"budget", "forced", "stop"} <= set(kinds)
    left_out = sum(int(gap.split()[0].replace(",", "")) for gap in gaps)
    assert left_out + sum(kind in ("reasoning", "forced", "answer", "ending") for kind in kinds) == 100_000
    assert len(page.html) < 50_000


def test_a_request_that_is_all_stores_stays_small(page_of):
    page = page_of(traced("r r " + "X! " * 1000).receipt())
    assert len(page.html) < 100_000
    assert "988 more stores left out" in page.one("lane")
    assert "of them forced" in page.one("strip")


@given(st.integers(0, 3000), st.lists(st.integers(-5, 3005), max_size=30), st.sampled_from([48, 360]))
def test_windows_cover_everything_once_and_show_the_first_landmark(length, landmarks, room):
    pieces = list(windows(length, landmarks, room))
    shown = [at for window, is_shown in pieces if is_shown for at in window]
    assert [at for window, _ in pieces for at in window] == list(range(length))
    assert len(shown) <= room
    assert all(landmark in shown for landmark in landmarks[:1] if 0 <= landmark < length)


def test_only_a_length_equal_to_its_budget_lies_on_the_line():
    counts = {(1000, 999, "sampled"): 3, (1000, 1000, "forced"): 2, (1000, 1001, "unclosed"): 1, (0, 0, "forced"): 1}
    zero, thousand = lengths.rows(lengths.Lengths(counts))
    under, on, over = (mark.percent for mark in thousand.marks)
    assert under < on == lengths.BUDGET_PERCENT == zero.marks[0].percent < over
    assert (thousand.requests, thousand.median, thousand.longest) == (6, 999, 1001)


def test_many_budgets_share_rows():
    rows = lengths.rows(lengths.Lengths({(budget, 1, "sampled"): 1 for budget in [*range(600), None]}))
    assert [row.budgets for row in rows] == [*((first, first + 99) for first in range(0, 600, 100)), None]


def test_rounding_never_says_none_or_all():
    assert [share(part, 1000) for part in (0, 1, 500, 999, 1000)] == ["0%", "<1%", "50%", ">99%", "100%"]
    assert [probability(value) for value in (1e-9, 0.128, 0.999, 1.0)] == ["1e-09", "0.13", ">0.99", "1"]
