import importlib.util
import os
import shutil

import pytest

from markertrace.report.page import render
from tests.report.pages import HOSTILE, SPELT_OUT, requests, save, tokenizer

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
PHONE = {"width": 320, "height": 640}
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
#: The least contrast of any text against what is behind it, as WCAG measures it.
MIN_CONTRAST = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => channels(colour).slice(0, 3).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  return Math.min(...[...document.body.querySelectorAll('*')].filter(each => each.textContent.trim()).map(each => {
    const ratio = light(getComputedStyle(each).color) / light(behind(each));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
#: All that tells one kind of token from another, but colour.
SHAPES = """() => Object.fromEntries([...document.querySelectorAll('.strip .t')].map(each => {
  const style = getComputedStyle(each), sign = getComputedStyle(each, '::before').content;
  return [each.className, [style.borderStyle, style.borderWidth, style.borderRadius, style.fontStyle, sign].join()];
}))"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium or not importlib.util.find_spec("playwright"):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("This needs chromium on PATH, and the playwright package.")
    playwright = importlib.import_module("playwright.sync_api")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """A page with every kind of token, and with hostile text wherever text can go."""
    folder = tmp_path_factory.mktemp("page")
    receipt = requests(
        "r r 0! 0! 0!",
        "r r X! a $ a X!",
        "r X a $",
        ("r " * 500 + "X! a $", {"budget": 500}),
        ("r r p! X! a $", {"quiet": "B", "forced_end": "p X", "engine": "4567abcd"}),
    ).receipt()
    first = receipt["requests"][0]
    first["id"] = first["findings"][0]["message"] = first["findings"][0]["next_step"] = HOSTILE
    first["findings"][0]["evidence"] = {HOSTILE: "w" * 500}
    receipt["requests"][1]["id"] = "w" * 500
    receipt["notes"], receipt["servers"][0]["vllm"] = [HOSTILE, "w" * 500], HOSTILE
    spellings = {"a": '"><img src=x>\x1b[2J', "X": "</think>" + "w" * 200}
    (folder / "page.html").write_bytes(render(save(folder, receipt), tokenizer(folder, **spellings)))
    return (folder / "page.html").as_uri()


@pytest.fixture
def visit(browser, address):
    def visit(**settings):
        page = browser.new_page(**settings)
        page.goto(address)
        return page

    yield visit
    for context in browser.contexts:
        context.close()


def test_the_page_asks_for_nothing(visit, address):
    page, asked, complaints = visit(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))  # the page's policy reports what it blocks here
    page.reload()
    page.evaluate(OPEN_ALL)
    page.screenshot()
    assert (asked, complaints) == ([address], [])


def test_hostile_text_stays_text(visit):
    page = visit()
    page.evaluate(OPEN_ALL)
    assert page.locator("script, img").count() == 0
    for place in (".note", ".name", ".notice.finding", ".inputs"):
        assert SPELT_OUT in page.locator(place).first.inner_text()
    assert page.locator(".strip .answer").first.inner_text() == '"><img src=x>\\x1b[2J'
    assert not {"\x1b", "\x07", "\u202e"} & set(page.content())


def test_light_and_dark_differ_and_both_are_legible(visit):
    pages = [visit(color_scheme=scheme) for scheme in ("light", "dark")]
    assert len({page.evaluate("getComputedStyle(document.body).backgroundColor") for page in pages}) == 2
    assert min(page.evaluate(MIN_CONTRAST) for page in pages) >= 4.5


def test_without_colour_every_kind_of_token_looks_different(visit):
    page = visit(forced_colors="active")
    shapes = page.evaluate(SHAPES)
    assert len(set(shapes.values())) == len(shapes) == 10
    assert page.evaluate(MIN_CONTRAST) >= 4.5


@pytest.mark.parametrize("width", [320, 750, 1000])
def test_nothing_scrolls_sideways_and_the_answer_is_on_the_first_screen(visit, width):
    page = visit(viewport=PHONE | {"width": width})
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.querySelectorAll('.panel')].every(each => each.scrollWidth <= each.clientWidth)")
    headline = page.locator("h1").bounding_box()
    assert headline["y"] + headline["height"] < PHONE["height"] / 3


def test_a_code_in_the_summary_opens_a_request_that_has_it(visit):
    page = visit()
    reason = page.locator(".notice.reason")
    assert not reason.is_visible()
    page.get_by_role("link", name="unobserved_row").click()
    reason.wait_for(state="visible", timeout=10_000)
