"""`markertrace budget` as people run it."""

import json

import pytest
from typer.testing import CliRunner

from markertrace.cli import build_app
from markertrace.errors import MarkertraceError
from tests.report.pages import HOSTILE, SPELT_OUT, requests
from tests.report.test_browser import MIN_CONTRAST, browser  # noqa: F401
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


def test_every_budget_of_a_sweep_is_shown_though_each_seed_counts_once(recorded_runs, monkeypatch):
    monkeypatch.setattr("markertrace.studies.budget.study.round_numbers", lambda until, most: [])
    estimates = json.loads(budget(recorded_runs / "patched-sweep", "--json").stdout)["estimates"]

    assert [each["budget"] for each in estimates] == [2, 5]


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


@pytest.fixture
def hostile(tmp_path):
    """Rows with hostile or endless text in their models' names and their file's."""
    first, second = rows_of(requests("r X a $", "r X a $"))
    return save_rows(tmp_path / "<img src=y>\x1b[2J", [first | {"model": HOSTILE}, second | {"model": "w" * 500}])


def test_text_stays_text_in_the_terminal(hostile):
    printed = budget(hostile).stdout

    assert "\\x1b]0;title\\x07\\u202e" in printed
    assert printed.replace("\n", "").isprintable()


def test_the_page_keeps_text_as_text_and_is_legible_at_any_width(browser, hostile, rows, tmp_path):  # noqa: F811
    budget(hostile, rows, DEMO, "--forced-share", "0.1", "--output", tmp_path / "page.html")

    with browser.new_page() as page:
        page.goto((tmp_path / "page.html").as_uri())

        assert page.locator("script, img").count() == 0
        assert SPELT_OUT in page.locator(".note").first.inner_text()
        assert "<img src=y>\\x1b[2J" in page.locator("header").inner_text()
        for scheme, width in (("light", 320), ("dark", 750), ("light", 1200)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 640})
            assert page.evaluate(MIN_CONTRAST) >= 4.5
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.locator(".band").bounding_box()["width"] > width / 3
