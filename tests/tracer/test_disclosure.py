"""What the workers log of a request, in full and under MARKERTRACE_TOKENS=markers."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from markertrace.format.header import Markers
from markertrace.format.masking import marker_lead, marks_in
from markertrace.runtime_patches.tracer import writer
from markertrace.runtime_patches.tracer.disclosure import Disclosure, Mask
from tests.tracer.rigs import CLOSE, OPEN, R, Traced

TURN, STOP = 30, 31
ROLES = {"turn_start": [TURN]}
MARKERS_ONLY = Disclosure(markers_only=True, roles=ROLES)
#: A close of two tokens, which the budget forces after one more.
LONG = Markers((OPEN,), (11, 12, CLOSE), (12, CLOSE))


def say(traced, name, *tokens):
    for token in tokens:
        logits = traced.logits(1)
        logits[:, token] = 60.0
        traced.step(name, logits=logits)


def marks(traced, name):
    traced.tracer.writer.drain(everything=True)
    return [tuple(mark) for commit in traced.logged(name, "marks") for mark in commit["marks"]]


def test_a_request_has_its_suffix_its_time_and_what_stands_in_for_its_prompt(device, tmp_path):
    traced, began = Traced(device, tmp_path, LONG, disclosure=Disclosure(roles=ROLES)), int(time.time())
    prefill_only = {"kv_transfer_params": {"do_remote_decode": True}}
    traced.add("all-0123abcd", None, prompt=(OPEN, TURN, 11, 12), extra_args=prefill_only)
    traced.add("none", None, prompt=(TURN, 12, OPEN, R), extra_args={"kv_transfer_params": "a client's text"})
    traced.add("long", None, prompt=(OPEN, *[R] * 100, TURN))
    traced.tracer.writer.drain()
    [(every,), (none,), (long,)] = [traced.logged(name, "request") for name in ("all", "none", "long")]
    keys = ("suffix", "lead", "turn_after_open", "prefill_only")
    assert [every[key] for key in keys] == ["0123abcd", [11, 12], True, True]
    assert (none.keys() & keys, long["turn_after_open"]) == (set(), True)
    assert began <= every["time"] <= time.time()


def test_outputs_of_one_shape_leave_the_same_records_whatever_their_text(device, tmp_path):
    traced = Traced(device, tmp_path, disclosure=MARKERS_ONLY)
    for name, word in (("a", 77), ("b", 88)):
        traced.add(name, 3, prompt=(OPEN, word), stop_token_ids=[STOP])
        say(traced, name, word, TURN, word, word, STOP)
        traced.rig.remove(name)
    assert marks(traced, "a") == [(3, TURN), (4, CLOSE), (6, STOP)]
    for kind in ("marks", "stores", "end", "commit"):
        assert traced.logged("a", kind) == traced.logged("b", kind)
    assert traced.logged("a", "stores") == [[[None, 4, 0, 1, CLOSE, None, 0.0, None, 3, 0, -1]]]
    assert (traced.logged("a", "end"), traced.logged("a", "commit")) == ([{"length": 7, "steps": None}], [])
    assert traced.logged("a", "request")[0]["digest"] is None


def test_a_markers_words_show_only_in_the_whole_marker_or_where_they_were_stored(device, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "TOKENS_IN_A_PIECE", 1)
    monkeypatch.setattr(writer, "_PIECE_BYTES", 4)
    traced = Traced(device, tmp_path, LONG, disclosure=MARKERS_ONLY)
    traced.add("split", None)
    say(traced, "split", 12, R, CLOSE, 12, CLOSE)
    traced.add("begun-in-the-prompt", None, prompt=(OPEN, 12))
    say(traced, "begun-in-the-prompt", CLOSE)
    traced.add("forced-in-part", 1)
    say(traced, "forced-in-part", R)
    assert marks(traced, "split") == [(5, 12), (6, CLOSE)]
    assert marks(traced, "begun-in-the-prompt") == [(2, CLOSE)]
    assert marks(traced, "forced-in-part") == [(2, 11)]


@pytest.mark.parametrize(("kept", "shown"), [([R, 12], [(3, 12), (4, CLOSE)]), ([R], [])])
def test_a_marker_goes_on_from_where_the_request_was_resumed(device, tmp_path, kept, shown):
    traced = Traced(device, tmp_path, LONG, disclosure=MARKERS_ONLY)
    traced.add("a", None)
    say(traced, "a", R, 12)
    traced.rig.add("a", (OPEN, R), output=kept, temperature=0.0, max_tokens=400)
    say(traced, "a", CLOSE)
    assert marks(traced, "a") == shown


@pytest.mark.parametrize("part", ["after_commit", "describe_request", "collate"])
def test_a_faults_cause_quotes_nothing(device, tmp_path, monkeypatch, part):
    def fail(*args):
        raise ValueError("a user's words")

    traced = Traced(device, tmp_path, disclosure=MARKERS_ONLY)
    monkeypatch.setattr(traced.tracer.observer if part == "after_commit" else writer, part, fail)
    traced.add("a", 1)
    traced.step("a")
    traced.tracer.writer.drain()
    (lost,) = traced.logged("a", "lost")
    assert lost["cause"].endswith(": ValueError")


IDS = st.lists(st.integers(0, 4), max_size=8)
MARKER = st.lists(st.integers(0, 2), min_size=1, max_size=3).map(tuple)


@given(st.builds(Markers, MARKER, MARKER, MARKER), IDS, st.lists(IDS.filter(len), max_size=5))
def test_marks_do_not_depend_on_where_the_pieces_are_cut(markers, prompt, pieces):
    mask, position, shown = Mask(markers, [3], {}, start=len(prompt)), len(prompt), set()
    mask.go_on_after(marker_lead(prompt, markers))
    for piece in pieces:
        shown.update(mask.marks(position, piece))
        position += len(piece)
    whole = marks_in([*prompt, *(token for piece in pieces for token in piece)], markers, {3})
    assert sorted(shown) == [mark for mark in whole if mark[0] >= len(prompt)]
