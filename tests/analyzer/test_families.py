"""Which family's ids the findings use, with a trace and without one."""

from pathlib import Path

import pytest

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.findings.vocabulary import Vocabulary
from markertrace.errors import MarkertraceError
from markertrace.format.families import FAMILIES, ROLES
from markertrace.format.roles import roles_in
from tests.families import use_ids, write_tokenizer
from tests.traces import findings, traced

ANOTHER_TURN = "r X a E S a $"
QWEN3_5 = {"O": 248068, "X": 248069, "E": 248046, "S": 248045}
R1_DISTILL_QWEN = {"O": 151648, "X": 151649, "E": 1, "S": 0, "r": 50}  # there, 0 and 1 are punctuation
R1_DISTILL_ROLES = {"turn_start": [151644, 151645, 151646], "turn_end": [151643]}


def codes(evidence, **options):
    return [code for code, _ in findings(evidence, **options)]


def response(prompt, tokens):
    return Choice("a test", prompt=prompt, tokens=tokens)


@pytest.mark.parametrize("anvil", [False, True])
@pytest.mark.parametrize(
    ("family", "ids"),
    [
        ("qwen3", QWEN3_5),
        ("deepseek", {"O": 128821, "X": 128822, "E": 1, "S": 128799}),
        ("gemma4", {"O": 100, "X": 101, "E": 106, "S": 105}),
        ("laguna", {"O": 18, "X": 19, "E": 24, "S": 23}),
        ("kimi-k2", {"O": 163606, "X": 163607, "E": 163586, "S": 163588}),
        ("minimax-m2", {"O": 200050, "X": 200051, "E": 200020, "S": 200019}),
        ("minimax-m3", {"O": 200059, "X": 200060, "E": 200020, "S": 200019}),
    ],
)
def test_a_trace_with_no_roles_gets_them_from_its_family(monkeypatch, family, ids, anvil):
    use_ids(monkeypatch, **ids, r=60, a=61)
    evidence = traced(ANOTHER_TURN, anvil=anvil)
    assert ("missing_stop_token", 3) in findings(evidence)
    assert findings(evidence, family=family) == findings(evidence)


def test_a_family_adds_the_roles_that_an_older_tracer_did_not_know(monkeypatch):
    use_ids(monkeypatch, {"turn_end": [163586]}, O=163606, X=163607, T=163595)
    assert "forced_in_tool_call" in codes(traced("r T X! a $"))


def test_a_family_whose_marker_fits_by_chance_is_not_used(monkeypatch):
    use_ids(monkeypatch, {"turn_start": [7], "turn_end": [9]}, O=100, X=101, E=106, S=105)
    assert codes(traced(ANOTHER_TURN)) == []
    with pytest.raises(MarkertraceError, match="do not fit this trace"):
        findings(traced(ANOTHER_TURN), family="gemma4")


@pytest.mark.parametrize("anvil", [False, True])
@pytest.mark.parametrize("family", ["deepseek", "qwen3"])
def test_a_family_that_does_not_fit_is_refused(monkeypatch, family, anvil):
    use_ids(monkeypatch, R1_DISTILL_ROLES, **R1_DISTILL_QWEN)
    evidence = traced(ANOTHER_TURN, anvil=anvil)
    assert codes(evidence) == []
    with pytest.raises(MarkertraceError, match=rf"--family {family} has the ids of .*\[151648\]\. Pass .*--tokenizer"):
        findings(evidence, family=family)


def test_the_refusal_names_the_family_that_fits(monkeypatch):
    use_ids(monkeypatch, **QWEN3_5)
    with pytest.raises(MarkertraceError, match="Use --family qwen3"):
        findings(traced("r X a $"), family="glm")


def test_a_family_fits_a_server_that_has_its_turn_tokens_and_other_markers(monkeypatch):
    use_ids(monkeypatch, {"turn_start": [151644], "turn_end": [151643, 151645]}, O=500, X=501, E=151645, S=151644)
    assert "missing_stop_token" in codes(traced(ANOTHER_TURN), family="qwen3")


@pytest.mark.parametrize("tag", [(72461, 4941, 12548), (10699,)], ids=["V4", "V4.1"])
def test_a_dsml_call_is_open_until_its_closing_tag(monkeypatch, tag):
    words = {f"w{place}": token for place, token in enumerate(tag)}
    roles = {"turn_start": [0, 128803, 128804], "turn_end": [1], "tool_start": [128806], "tool_end": [128807]}
    use_ids(monkeypatch, roles, O=128821, X=128822, r=60, less=30, less_slash=1718, dsml=128825, **words)
    opening, closing = (f"{bracket} dsml {' '.join(words)}" for bracket in ("less", "less_slash"))

    def forced_after(reasoning):
        return codes(traced(f"{reasoning} X! a $", budget=len(reasoning.split())))

    assert "forced_in_tool_call" in forced_after(f"r {opening} r")
    assert "forced_in_tool_call" not in forced_after(f"r {opening} r {closing} r")
    assert "forced_in_tool_call" not in forced_after("r less r")
    use_ids(monkeypatch, roles, S=128803)
    assert "missing_stop_token" not in codes(traced(f"r X {opening} r {closing} S a $")), "a phrase cannot be a stop"


@pytest.mark.parametrize(
    ("family", "prompt", "tokens", "close", "stop_ids"),
    [
        ("qwen3", [151644, 5], [151667, 5], (151668,), [151645, 151643]),
        ("qwen3", [], [5, 248046], (248069,), [248046, 248044]),
        ("deepseek", [0, 128804, 128799], [5, 1], (128799,), [1]),
        ("deepseek", [0, 128799, 128804, 128821], [5, 128822, 1], (128822,), [1]),
        ("kimi-k3", [163587, 39964, 163589], [5], (163588, 39964, 163589), [163586]),
    ],
)
def test_with_no_trace_the_response_selects_a_familys_ids(family, prompt, tokens, close, stop_ids):
    conventions = Vocabulary(family=family).of_response(response(prompt, tokens))
    assert (conventions.markers.natural_end, conventions.stop_ids) == (close, stop_ids)


def test_ids_that_a_response_does_not_show_are_not_used():
    of_qwen = response([151644, 0], [151667, 1, 0, 151668, 151645])
    conventions = Vocabulary(family="deepseek").of_response(of_qwen)
    assert (conventions.markers, conventions.stop_ids, conventions.close_text) == (None, [], "</think>")
    assert Vocabulary().of_response(of_qwen).markers is None


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tokenizer_alone_gives_its_familys_markers_and_roles(tmp_path, name):
    family, tokenizer = FAMILIES[name], write_tokenizer(tmp_path, name)
    conventions = Vocabulary(tokenizer).of_response(response([], []))

    def text(ids):
        return tokenizer.decode([ids] if isinstance(ids, int) else list(ids), skip_special_tokens=False)

    assert (text(conventions.markers.start), text(conventions.markers.natural_end)) == (family.open, family.close)
    assert conventions.has_several_messages == (name == "harmony")
    for role in ROLES:
        assert set(map(text, conventions.roles[role])) == set(family.spellings(role))
    in_header = roles_in(tokenizer.get_vocab())
    assert set(map(text, in_header["turn_end"])) == set(family.turn_end)


def test_a_tokenizer_with_no_token_for_a_marker_spells_it_out():
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate("</think>")}, merges=[]))
    assert Vocabulary(tokenizer).of_response(response([], [])).markers.natural_end == tuple(range(8))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_id_belongs_to_a_spelling_and_each_family_is_in_the_docs(name):
    family = FAMILIES[name]
    page = (Path(__file__).parents[2] / "docs/reference/families.md").read_text()
    assert f"| `{name}` |" in page
    spellings = {family.open, family.close, *(spelling for role in ROLES for spelling in family.spellings(role))}
    for ids in family.id_sets.values():
        assert {family.open, family.close} <= set(ids) <= spellings
        assert len(set(ids.values())) == len(ids)
        assert all(str(ids[marker]).strip("(").partition(",")[0] in page for marker in (family.open, family.close))
