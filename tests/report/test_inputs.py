import copy
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from markertrace.bundles import seal
from markertrace.bundles.manifest import Analysis
from markertrace.errors import MarkertraceError, Refused
from markertrace.rehearsal.model import write_model
from markertrace.report.page import render
from tests.report.pages import Page, requests, save
from tests.traces import traced

ROOT = Path(__file__).parents[2]
RECEIPT = traced("r r X! a $ a").receipt()
TEXT = json.dumps(RECEIPT, indent=1)


def report(*arguments, **options):
    command = [sys.executable, "-m", "markertrace", "report", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_command_writes_a_page_once(tmp_path):
    receipt, output = save(tmp_path, traced("r r X! a $ a").receipt(rules="exact")), tmp_path / "page.html"
    assert report(receipt, "--output", output).returncode == 0
    again = report(save(tmp_path, RECEIPT), "--output", output)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
    assert "Unknown: the evidence gives no verdict" in output.read_text()


def test_a_receipt_may_come_down_a_pipe(tmp_path):
    assert report("/dev/stdin", "--output", tmp_path / "page.html", input=TEXT).returncode == 0
    assert "The budget forced the close" in (tmp_path / "page.html").read_text()


def test_a_bad_file_leaves_no_page_and_no_escape_on_the_terminal(tmp_path):
    result = report(save(tmp_path, {"schema": "\x1b[2J"}), "--output", tmp_path / "page.html")
    assert result.returncode == 2
    assert "is not a receipt: its schema is \\x1b[2J" in result.stderr
    assert not (tmp_path / "page.html").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a receipt: it is empty"),
        (traced("r X $").log, "not a receipt: it does not start as a JSON object"),
        (bytes(range(256)), "not a receipt"),
        (json.dumps(traced("r X $").responses[0]).encode(), "not a receipt: it names no schema"),
        (b'{"id":1}\n{"id":2}\n', "not one JSON document.*without --format jsonl"),
        (b'{"a":' * 100_000, "not a receipt"),
        (gzip.compress(TEXT.encode(), mtime=0), "compressed"),
        (TEXT.replace("receipt/1", "receipt/2").encode(), "Upgrade markertrace"),
        (TEXT[:-200].encode(), "damaged: its JSON is cut short"),
        (TEXT.replace('"notes"', '"nodes"').encode(), "damaged: .*`notes`"),
        (TEXT.replace('"verdict": "forced"', '"verdict": "x"').encode(), "damaged: in request 1"),
        (TEXT.replace('"verdict": "forced"', '"verdict": "sampled"').encode(), "summary does not count"),
        (TEXT.replace('"tokens": 5', '"tokens": 9999999999').encode(), "fewer tokens than it counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_sound_receipt_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(MarkertraceError, match=message):
        render(tmp_path / "file")


def test_a_missing_file_and_a_plain_folder(tmp_path):
    with pytest.raises(MarkertraceError, match="No such file"):
        render(tmp_path / "absent.json")
    with pytest.raises(MarkertraceError, match="not a bundle"):
        render(tmp_path)


def test_an_unknown_cannot_be_passed_off_as_reconciled(tmp_path):
    receipt = traced("r r X! a $ a").receipt(rules="exact") | {"status": "reconciled"}
    with pytest.raises(MarkertraceError, match="says reconciled"):
        render(save(tmp_path, receipt))
    receipt["requests"][0]["status"] = "reconciled"
    with pytest.raises(MarkertraceError, match="does not fit its reasons"):
        render(save(tmp_path, receipt))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_receipt_saved_on_windows(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert Page(tmp_path / "saved.json").one("h1") == "The budget forced the close"


def test_half_a_surrogate_pair_in_an_id(page_of):
    receipt = traced("r X $").with_response(lambda response: response.update(id="a\ud800b")).receipt()
    assert "a?b" in page_of(receipt).one("summary")


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


@pytest.mark.parametrize("odd", [None, -1, 1 << 62, "x", []])
def test_any_one_damaged_field_gives_a_small_page_or_a_clear_error(tmp_path, odd):
    sound = requests("r r X! X! a $ a", "r X $", anvil=True).receipt()
    for *parents, key in places(sound):
        receipt = holder = copy.deepcopy(sound)
        for parent in parents:
            holder = holder[parent]
        holder[key] = odd
        try:
            assert len(render(save(tmp_path, receipt))) < 50_000
        except MarkertraceError as error:
            assert "damaged" in str(error) or "not a receipt" in str(error)


COUNTS = [
    *("tokens", "reasoning_tokens", "tail", "forced_indices.0", "closes.0.index", "closes.0.first_forced_index"),
    *("closes.0.ranks.0.rank", "output.budget_lines.0", "output.ranks.0.rank"),
]
SIGNED = [
    *("choice", "budget", "closes.0.top_token", "findings.0.index", "output.token_ids.0", "output.spans.0.1"),
    *(f"output.ranks.0.stores.0.{key}" for key in ("index", "step", "row", "token", "top_token")),
    *(f"output.ranks.0.steps.0.{key}" for key in ("step", "index", "kept")),
]


def with_value(place, value):
    receipt = copy.deepcopy(RECEIPT)
    holder = receipt["requests"][0]
    holder["output"]["ranks"][0]["steps"] = [{"step": 0, "index": 0, "kept": 1, "rows": "L"}]
    *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
    for key in parents:
        holder = holder[key]
    holder[last] = value
    return receipt


@pytest.mark.parametrize("place", COUNTS + SIGNED)
def test_a_number_out_of_range_is_refused(tmp_path, place):
    for number in (1 << 63, -1 if place in COUNTS else -(1 << 63)):
        with pytest.raises(MarkertraceError, match=r"damaged: in request 1, .* out of range"):
            render(save(tmp_path, with_value(place, number)))


def test_a_row_with_an_unknown_letter_is_refused(tmp_path):
    with pytest.raises(MarkertraceError, match="damaged: in request 1, the rows of step 0"):
        render(save(tmp_path, with_value("output.ranks.0.steps.0.rows", "LxL")))


def test_a_lost_budget_is_not_read_as_no_budget(tmp_path):
    receipt = copy.deepcopy(RECEIPT)
    del receipt["requests"][0]["budget"]
    with pytest.raises(MarkertraceError, match=r"damaged: in request 1, .*`budget`"):
        render(save(tmp_path, receipt))


@pytest.mark.parametrize(("status", "code"), [("reconciled", "incomplete_trace"), ("not_reconciled", "missing_rank")])
def test_no_other_reason_goes_with_verdicts(tmp_path, status, code):
    receipt = with_value("status", status)
    receipt["requests"][0]["reasons"] = [{"code": code, "message": ""}]
    with pytest.raises(MarkertraceError, match="does not fit its reasons"):
        render(save(tmp_path, receipt))


def bundle_of(folder, **receipts):
    (folder / "README.md").write_text("# A run\n\nThe server <never> came up.\n")
    for name, receipt in receipts.items():
        (folder / name).write_text(json.dumps(receipt))
    analyses = [Analysis(name, "stop-aware/1", "stop-aware/1", [], [], [], []) for name in receipts]
    seal.seal(folder, {"README.md": "readme"} | dict.fromkeys(receipts, "receipt"), ["rehearsal"], analyses)
    return folder


def test_a_bundle_with_no_receipt_gives_no_verdict(tmp_path):
    page = Page(bundle_of(tmp_path))
    assert page.one("h1") == "No verdict: this bundle holds no receipt"
    assert "The server <never> came up." in page.one("pre")


def test_a_later_receipt_stands_beside_the_first(tmp_path):
    bundle = bundle_of(tmp_path, first=traced("r r X! a $ a").receipt(rules="exact"))
    seal.add(bundle, "receipts/later.json", "receipt", TEXT.encode())
    page = Page(bundle)
    first, later = page.all("contents")
    assert first.startswith("Unknown") and "added" not in first
    assert later.startswith("The budget forced the close") and later.endswith("added after the run")
    assert "rehearsal" in page.one("header")


def test_a_changed_bundle_is_refused(tmp_path):
    bundle = bundle_of(tmp_path, first=RECEIPT)
    (bundle / "first").write_text(TEXT)
    with pytest.raises(Refused, match="changed: first"):
        render(bundle)


def test_the_recorded_demo(tmp_path):
    page = Page(ROOT / "examples" / "demo", str(write_model(tmp_path / "tiny")))
    assert page.one("h1") == "The budget forced 2 of 3 closes"
    assert "This is not a CUDA run." in page.one("verdict")
    assert page.all("strip")[0].startswith("<think>abcdebudget 5</think>forced · 6ABCDEFGH<|im_end|>stop token")
    assert [row for row in page.kinds_in("steps") if row in ("kept", "thrown")] == ["kept", "thrown", "thrown"]
    early, sampled, on_time = page.all("close")
    assert "its top choice was f" in early
    assert "sampled. The budget ran and left its row alone (ranks 0, 1)." in sampled
    assert "the top choice anyway" in on_time
