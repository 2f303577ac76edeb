"""What each kind of request says of the budget that it needed, and what is left out or counted once."""

import gzip
import json

import pytest

from markertrace.errors import MarkertraceError
from markertrace.studies.budget import wording
from markertrace.studies.budget.curve import Need
from markertrace.studies.budget.inputs import Build, _draw
from markertrace.studies.budget.needs import LeftOut
from markertrace.studies.budget.sample import gather
from tests.report.pages import requests
from tests.studies.budget.inputs import DEMO, RELEASED, as_released, rows_of, save_receipt, save_rows
from tests.traces import traced

ROOMY = {"budget": 9}
#: An output, its details, and the smallest budget that leaves it alone, or what that is known to exceed.
KINDS = {
    "sampled": ("r r r X a $", ROOMY, Need(4, False, 9)),
    "no budget": ("r r r X a $", {"budget": None}, Need(4, False, None)),
    "the model opens": ("O r r r X a $", ROOMY | {"prompt": "a"}, Need(4, False, 9)),
    "closed at once": ("X a $", ROOMY, Need(1, False, 9)),
    "closed on the last token": ("r r X", ROOMY, Need(3, False, 9)),
    "closed twice": ("r X a X a $", ROOMY, Need(2, False, 9)),
    "stop token": ("r r r $", ROOMY, Need(4, False, 9)),
    "forced": ("r r X! a $", {}, Need(2, True, 2)),
    "forced with a phrase": ("r r p! p! X! a $", {"forced_end": "p p X"}, Need(2, True, 2)),
    "capped in the phrase": ("r r p! p!", {"forced_end": "p p X"}, Need(2, True, 2)),
    "forced by a budget of 0": ("X! a $", {"budget": 0}, Need(0, True, 0)),
    "budget not applied": ("r r r r X a $", {}, Need(2, True, 2)),
    "cap": ("r r r", ROOMY, Need(3, True, 9)),
    "stop string": ("r r r r X a $", ROOMY | {"stop_string_after": 3}, Need(3, True, 9)),
    "no reasoning": ("a a $", ROOMY | {"prompt": "O X"}, Need(0, False, 9)),
    "never opened": ("r r r r X a $", {"prompt": "a"}, Need(0, False, 2)),
    "reopened": ("r X a O r X a $", ROOMY, LeftOut.REOPENED),
    "reopened and capped": ("r X a O r r r r", ROOMY, LeftOut.REOPENED),
    "spent by the prompt": ("X! a $", {"prompt": "O r r r"}, LeftOut.SPENT_BY_PROMPT),
    "forced too soon": ("r X! a $", ROOMY, LeftOut.FORCED_UNDUE),
}
#: The first release's rows cannot show these.
NEED_SPANS = {
    "the prompt holds some": ("r X a $", ROOMY | {"prompt": "O r r r"}, Need(5, False, 9)),
    "a close of two tokens": (
        "r r x1 x2 a $",
        ROOMY | {"natural_end": "x1 x2", "forced_end": "x1 x2"},
        Need(4, False, 9),
    ),
    "a tool call in the span": ("r T a a t $", ROOMY, Need(6, False, 9)),
    "reopened inside the span": ("r O r X a $", ROOMY, LeftOut.REOPENED),
}
MIXED = requests("r r X! a $", "r X a $", ("r r r X a $", ROOMY), time=1_800_000_000, suffix="0123abcd")


def outcome(path):
    sample = gather([path])
    (only,) = [*sample.needs, *sample.left_out.elements()]
    return only


def notes(*paths):
    return " ".join(wording.notes(gather(paths)))


@pytest.mark.parametrize("kind", KINDS | NEED_SPANS)
def test_rows_and_receipts_give_the_need(tmp_path, kind):
    output, details, expected = (KINDS | NEED_SPANS)[kind]
    evidence = traced(output, **details)

    assert outcome(save_rows(tmp_path / "rows", rows_of(evidence))) == expected
    assert outcome(save_receipt(tmp_path / "receipt", evidence)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_releases_rows_give_the_same(tmp_path, kind):
    output, details, expected = KINDS[kind]

    assert outcome(save_rows(tmp_path / "rows", as_released(rows_of(traced(output, **details))))) == expected


def test_an_abort_and_a_request_in_flight_are_censored(tmp_path):
    evidence = traced("r r r", budget=9, max_tokens=50)
    aborted = evidence.with_response(lambda response: response["choices"][0].update(finish_reason="abort"))
    in_flight = save_receipt(tmp_path / "in-flight", evidence.without(kind="end"), with_responses=False)

    assert outcome(save_receipt(tmp_path / "aborted", aborted)) == outcome(in_flight) == Need(3, True, 9)
    assert "1 came from the workers' trace, unchecked" in notes(in_flight)


def test_an_unknown_request_is_left_out(tmp_path):
    lost_a_rank = traced("r r X! a $").without(rank=1, kind="commit")

    assert outcome(save_receipt(tmp_path / "receipt", lost_a_rank)) == LeftOut.UNKNOWN


def test_leaving_out_a_forced_request_is_said_to_bias_the_shares(tmp_path):
    receipt = save_receipt(tmp_path / "receipt", requests("r r X! a O r X a $", "r X a $"))

    assert "forced 1 of those left out" in notes(receipt)


def test_old_rows_learn_what_the_prompt_held_from_the_forced_ones(tmp_path):
    evidence = requests("r r X! a $", "r X a $", prompt="O r r r", budget=5)
    old = save_rows(tmp_path / "old", as_released(rows_of(evidence)))

    assert gather([old]).needs == [Need(5, True, 5), Need(5, False, 5)]
    assert "taken to be 3" in notes(old)
    assert "taken to be" not in notes(save_rows(tmp_path / "new", rows_of(evidence)))


@pytest.mark.parametrize(
    "name", ["receipts/rows.jsonl", "receipts/reconciled.json", "receipts/logs-only.json", "bundles/private"]
)
def test_what_the_release_wrote_is_read(name):
    sample = gather([RELEASED / name])

    assert Need(27, False, 40) in sample.needs
    assert len(sample.needs) + sample.same_draw == 2


def test_a_failed_request_of_a_bundle_is_counted_once():
    assert +gather([RELEASED / "bundles/failed"] * 2).left_out == {LeftOut.UNKNOWN: 1, LeftOut.NOT_JUDGED: 1}


def test_a_request_counts_once_in_whatever_forms_it_is_given(tmp_path):
    receipt = save_receipt(tmp_path / "receipt", MIXED)
    rows = rows_of(MIXED)
    others = [
        receipt,
        save_receipt(tmp_path / "log-alone", MIXED, with_responses=False),
        save_rows(tmp_path / "joined", rows * 2),
        save_rows(tmp_path / "old", as_released(rows)),
        save_rows(tmp_path / "duckdb", [row | {"time": row["time"].replace("T", " ")[:19]} for row in rows]),
    ]

    sample = gather([*others, receipt])

    assert (sample.needs, sample.given_twice) == (gather([receipt]).needs, 18)


@pytest.mark.parametrize(
    ("logged", "response", "choice"),
    [
        ("1_chatcmpl-a", "chatcmpl-a", 1),
        ("cmpl-a-2", "cmpl-a", 2),
        ("1_cmpl-a-7-0", "cmpl-a-7", 1),
        ("resp_a_0", "resp_a", 0),
    ],
)
def test_a_name_in_the_log_is_known_for_its_responses(tmp_path, logged, response, choice):
    row = rows_of(MIXED)[0]
    rows = [row | {"id": logged, "response_from": "server"}, row | {"id": response, "choice": choice}]

    assert gather([save_rows(tmp_path / "rows", rows)]).given_twice == 1


def test_requests_that_only_share_an_id_all_count(tmp_path):
    row = rows_of(MIXED)[0]
    rows = [row, row | {"choice": 1}, row | {"engine": "4567abcd"}, row | {"time": "2030-01-01T00:00:00Z"}]

    assert len(gather([save_rows(tmp_path / "rows", rows)]).needs) == 4


def test_a_request_that_was_in_flight_in_one_input_is_taken_from_the_other(tmp_path):
    early = traced("r", budget=9, max_tokens=50, time=1_800_000_000).without(kind="end")
    late = traced("r r X a $", budget=9, max_tokens=50, time=1_800_000_000)
    paths = [save_receipt(tmp_path / name, each, with_responses=False) for name, each in [("a", early), ("b", late)]]

    assert gather(paths).needs == [Need(3, False, 9)]


def test_one_prompt_and_seed_is_one_draw_but_its_answers_count_at_each_budget():
    sample = gather([DEMO / "receipts/receipt.json", DEMO])

    assert (sample.needs, sample.given_twice, sample.same_draw) == ([Need(27, False, 40)], 3, 2)
    assert [(each.budget, each.right.count, each.right.total) for each in sample.accuracy] == [
        (5, 1, 1),
        (26, 1, 1),
        (40, 1, 1),
    ]


def test_choices_that_share_a_seed_are_one_draw(recorded_runs):
    """Eight seeds, each with two choices and two budgets. The second choice of seed 7 draws with seed 8."""
    sample = gather([recorded_runs / "patched-sweep"])

    assert (len(sample.needs), sample.same_draw) == (9, 23)
    assert {need.budget for need in sample.needs} == {5}


@pytest.mark.parametrize(
    ("first", "second", "is_one_draw"),
    [
        ({"max_tokens": 10}, {"max_completion_tokens": 99, "stream": True}, True),
        ({"user": "customer-4711"}, {"user": "anon-user-1"}, True),
        ({"temperature": 0}, {"temperature": 0, "seed": 2}, True),
        ({"temperature": 0.5}, {"temperature": 1}, False),
        ({}, {"seed": 2}, False),
        ({"seed": -1}, {"seed": -1}, False),
    ],
)
def test_only_what_can_change_the_tokens_makes_another_draw(first, second, is_one_draw):
    body = {"messages": ["Think."], "seed": 1}
    draw, other = (_draw(body | members, 0, Build()) for members in (first, second))

    assert (draw is not None and draw == other) == is_one_draw


def test_pooled_models_and_builds_are_named(tmp_path):
    def receipt(name, **server):
        document = traced("r X a $", id=name).receipt()
        document["servers"][0] |= {"model": "small"} | server
        (tmp_path / name).write_text(json.dumps(document))
        return tmp_path / name

    first = receipt("a")

    assert "pool" not in notes(first, receipt("b")).replace(wording.POOLING, "")
    assert "pools 2 models: large; small." in notes(first, receipt("c", model="large"))
    assert "2 builds: vLLM 0.35.0; vLLM 0.35.0 with fix." in notes(first, receipt("d", patches=["fix"]))
    assert "pools servers whose sources" in notes(first, receipt("e", sources={"vllm/other.py": "1" * 64}))
    assert "may pool different ones" in notes(first, save_rows(tmp_path / "rows", rows_of(MIXED)))


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: gzip.compress(text.encode()), id="gzip"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=2).encode(), id="jq -s"),
        pytest.param(lambda text: text.replace('"budget": 2,', '"budget": 2.0,').encode(), id="pandas"),
    ],
)
def test_rows_are_read_however_they_were_saved(tmp_path, resave):
    clean = save_rows(tmp_path / "clean", rows_of(MIXED))
    (tmp_path / "saved").write_bytes(resave(clean.read_text()))

    assert gather([tmp_path / "saved"]).needs == gather([clean]).needs != []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "rows line 3 is cut short"),
        (lambda text: text + "done\n", "cannot be read after row 3"),
        (lambda text: text.replace('"budget": 9, ', ""), "Row 3 of rows is damaged: .* `budget`"),
        (lambda text: text.replace('"tokens": 6', '"tokens": -6'), r"Row 3 of rows is damaged: .*\$\.tokens"),
        (lambda text: text.replace("[[0, 4]]", "[[0, 400]]"), "Row 3 of rows is damaged: a span ends"),
        (lambda text: text.replace('["forced"]', "[]"), "differ in length"),
        (lambda text: "id,budget\na,2\n", "is neither rows nor a receipt"),
        (lambda text: '{"choices": []}', "is neither rows nor a receipt"),
    ],
)
def test_damaged_rows_are_refused(tmp_path, damage, message):
    path = save_rows(tmp_path / "rows", rows_of(MIXED))
    path.write_text(damage(path.read_text()))

    with pytest.raises(MarkertraceError, match=message):
        gather([path])


def test_the_rows_of_a_period_with_no_requests_are_no_error(tmp_path):
    assert "There is no request in" in notes(DEMO, save_rows(tmp_path / "quiet", []))
