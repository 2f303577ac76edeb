"""Users' text stays text, in the terminal and in Chromium, and the page is legible at any width."""

import json

import pytest

from tests.released.rig import markertrace
from tests.report.pages import HOSTILE, SPELT_OUT
from tests.report.test_browser import MIN_CONTRAST, OPEN_ALL, browser  # noqa: F401
from tests.studies.comparing import FORCED, RUNS_ON, SAMPLED, receipt_with_requests, saved

CONTROLS = {"\x1b", "\x07", "\u202e"}


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Two receipts, with hostile or endless text wherever text can go."""
    a = receipt_with_requests([RUNS_ON] * 10, seeds=range(10))
    b = receipt_with_requests([FORCED] * 5 + [SAMPLED] * 5, seeds=range(10))
    a["requests"][0]["id"], a["requests"][1]["id"] = "<img src=x>\x1b[2J", "w" * 500
    for request in a["requests"]:
        request["findings"][0]["code"] = HOSTILE
    a["notes"], a["rules"] = [HOSTILE, "w" * 5000], HOSTILE
    a["servers"][0] |= {"vllm": HOSTILE, "model": "w" * 500}
    a["servers"][0]["topology"][HOSTILE], b["servers"][0]["topology"][HOSTILE] = 1, 2
    folder = tmp_path_factory.mktemp("hostile") / "<img src=x>\x1b[2J"
    folder.mkdir()
    return saved(folder, a, b)


def test_text_stays_text_in_the_terminal_and_in_json(hostile):
    table, printed_json = markertrace("compare", *hostile), markertrace("compare", *hostile, "--json")

    assert table.startswith(f"A and B differ: {SPELT_OUT} is more common in A.")
    assert not CONTROLS & {*table, *printed_json}
    assert f"A: {HOSTILE}" in json.loads(printed_json)["limits"]


def test_the_page_keeps_text_as_text_and_is_legible_in_light_and_dark_at_any_width(browser, hostile, tmp_path):  # noqa: F811
    markertrace("compare", *hostile, "--output", tmp_path / "page.html")
    with browser.new_page() as page:
        page.goto((tmp_path / "page.html").as_uri())
        page.evaluate(OPEN_ALL)

        assert page.locator("script, img").count() == 0
        assert not CONTROLS & set(page.content())
        for place in ("h1", ".limits", ".builds", ".pair"):
            assert SPELT_OUT in page.locator(place).first.inner_text()
        assert page.locator(".pair").count() == 10
        for scheme, width in (("light", 320), ("dark", 750), ("light", 1200)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 640})
            assert page.evaluate(MIN_CONTRAST) >= 4.5
            assert page.evaluate("document.documentElement.scrollWidth") == width
