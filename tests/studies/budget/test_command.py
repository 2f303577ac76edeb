"""`markertrace budget` as people run it."""

import json

import pytest
from typer.testing import CliRunner

from markertrace.cli import build_app
from markertrace.errors import MarkertraceError
from tests.report.pages import HOSTILE, requests
from tests.studies.budget.inputs import DEMO, RELEASED, rows_of, save_rows


def budget(*arguments):
    return CliRunner().invoke(build_app("budget"), ["budget", *map(str, arguments)], catch_exceptions=False)


def first_words(result):
    return " ".join(result.stdout.partition("\n\n")[0].split())


@pytest.fixture
def rows(tmp_path):
    """Of 100 requests under a budget of 6, 80 need 2, 19 need 5, and one is forced."""
    short, long, forced = rows_of(requests("r X a $", "r r r r X a $", "r r r r r r X! a $", budget=6))
    hundred = [short] * 80 + [long] * 19 + [forced]
    return save_rows(tmp_path / "rows.jsonl", [row | {"id": f"chatcmpl-{n}"} for n, row in enumerate(hundred)])


def test_the_json_has_the_estimates_and_the_suggestion(rows):
    result = budget(rows, "--at", 4, 7, "--forced-share", "0.1", "--json")

    low, high = pytest.approx(0.1267, abs=1e-4), pytest.approx(0.2918, abs=1e-4)
    assert json.loads(result.stdout) == {
        "estimates": [
            {"budget": 4, "forced_share": pytest.approx(0.2), "low": low, "high": high},
            {"budget": 7, "forced_share": None, "low": None, "high": None},
        ],
        "suggested": 5,
    }
    assert "100  used" in result.stderr
    assert "not chosen by difficulty" in result.stderr


@pytest.mark.parametrize(
    ("share", "words"),
    [
        (
            "10%",
            "A budget of 5 forces at most 10% of requests. It would force about 1.0% (95% interval: 0.03% to 5.4%)",
        ),
        ("0.05", "Too few requests went that far"),
        ("0.005", "The data ends at a budget of 6, which would still force about 1.0%"),
    ],
)
def test_the_terminal_leads_with_the_answer(rows, share, words):
    result = budget(rows, "--forced-share", share)

    assert words in first_words(result)
    assert result.exit_code == 0


def test_with_no_usable_request_all_is_null_and_it_exits_1(tmp_path):
    result = budget(RELEASED / "receipts/unknown.json", "--at", 8, "--json", "--output", tmp_path / "page.html")

    nothing = {"budget": 8, "forced_share": None, "low": None, "high": None}
    assert (result.exit_code, json.loads(result.stdout)) == (1, {"estimates": [nothing], "suggested": None})
    assert "no request can be used" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        *(["--at", word] for word in ("-1", "1.5", "4k", "1,024", "9" * 10, "")),
        *(["--forced-share", word] for word in ("0", "1", "5", "nan", "0,05", "100%", "1e-400")),
    ],
)
def test_a_bad_number_is_refused_before_any_input_is_read(flags):
    with pytest.raises(MarkertraceError, match=f"{flags[0]} is .* Give"):
        budget("no-such-file", *flags)


def test_a_page_replaces_nothing(rows):
    before = rows.read_bytes()

    with pytest.raises(MarkertraceError, match="already exists"):
        budget(rows, "--output", rows)
    assert rows.read_bytes() == before


def test_only_cases_with_answers_give_the_accuracy_plot(tmp_path, rows):
    budget(DEMO, "--output", tmp_path / "bundle.html")
    budget(rows, "--output", tmp_path / "rows.html")

    assert (tmp_path / "bundle.html").read_text().count('<circle class="dot"') == 3
    assert 'id="accuracy"' not in (tmp_path / "rows.html").read_text()


def test_a_models_name_and_a_files_stay_text(tmp_path):
    first, second = rows_of(requests("r X a $", "r X a $"))
    rows = save_rows(tmp_path / "<img src=y>\x1b[2J", [first | {"model": HOSTILE}, second | {"model": "other"}])

    printed = budget(rows, "--output", tmp_path / "page.html").stdout

    page = (tmp_path / "page.html").read_text()
    assert "\\x1b]0;title\\x07\\u202e" in printed
    assert "&lt;script&gt;" in page
    assert "&lt;img src=y&gt;\\x1b[2J" in page
    assert [text for text in ("<script", "<img", "\x1b", "\u202e") if text in page] == []
    assert printed.replace("\n", "").isprintable()
