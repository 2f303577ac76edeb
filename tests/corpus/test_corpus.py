"""A released rule set never changes a verdict. The stored cases hold each one to that, rule by rule."""

import dataclasses
import re
import subprocess

import pytest

from markertrace.analyzers.verdicts import sets
from markertrace.analyzers.verdicts.codes import Code
from tests.conftest import ROOT
from tests.corpus.cases import CASES, judged, names, outcomes


def applies(rules, trace_format):
    return trace_format == "native" or not RULE_SETS[rules].matches_by_id


RULE_SETS = {rule_set.name: rule_set for rule_set in sets.BY_NAME.values()}
STORED = [(name, rules, outcome) for name in names() for rules, outcome in outcomes(name).items()]
EVERY_RULE = [
    pytest.param(rule_set, stage, rule, id=f"{rule_set.name}-{stage}-{rule.__name__}")
    for rule_set in RULE_SETS.values()
    for stage, rules in vars(rule_set).items()
    if isinstance(rules, tuple) and applies(rule_set.name, "anvil" if stage.startswith("anvil") else "native")
    for rule in rules
]

#: What the older format cannot express: it has no headers, no ids, no partial traces and no request settings.
NEVER_IN_ANVIL = {
    *("unsupported_format", "mixed_formats", "missing_header", "selftest_mismatch", "builds_differ"),
    *("beam_search", "missing_record", "incomplete_trace", "replayed_tokens"),
}
NEVER_IN_NATIVE = {"missing_start", "missing_step"}


def cannot_occur(trace_format, rules):
    codes = set(NEVER_IN_ANVIL if trace_format == "anvil" else NEVER_IN_NATIVE)
    if not RULE_SETS[rules].matches_by_id:
        codes |= {"no_server_record", "request_failed"}
    if rules.startswith("exact"):
        codes.add("stop_mismatch")
    elif trace_format == "native":
        codes.add("missing_end")
    return codes


@pytest.mark.parametrize(("name", "rules", "outcome"), STORED, ids=[f"{name}-{rules}" for name, rules, _ in STORED])
def test_a_stored_case_keeps_its_outcome(name, rules, outcome):
    assert judged(name, rules) == outcome


@pytest.mark.parametrize(
    ("trace_format", "rules"),
    [
        (trace_format, rules)
        for rules in RULE_SETS
        for trace_format in ("native", "anvil")
        if applies(rules, trace_format)
    ],
)
def test_every_code_and_verdict_is_stored_wherever_it_can_occur(trace_format, rules):
    stored = [outcome for name, used, outcome in STORED if used == rules and name.startswith(trace_format)]
    entries = [entry for outcome in stored for entry in outcome["requests"]]
    codes = {code for part in stored + entries for code in part["reasons"]}
    assert codes == set(Code) - cannot_occur(trace_format, rules)
    assert {verdict for entry in entries for _, verdict in entry["closes"]} == {"forced", "sampled", "unknown"}
    assert any(entry["forced_indices"] for entry in entries)


def differs(name, rules, outcome):
    try:
        return judged(name, rules) != outcome
    except (AssertionError, AttributeError, IndexError, KeyError, ValueError):  # a later rule relied on the deleted one
        return True


@pytest.mark.parametrize(("rule_set", "stage", "rule"), EVERY_RULE)
def test_deleting_any_one_rule_fails_the_corpus(monkeypatch, rule_set, stage, rule):
    others = [other for other in getattr(rule_set, stage) if other is not rule]
    for name, named in sets.BY_NAME.items():
        if named is rule_set:
            monkeypatch.setitem(sets.BY_NAME, name, dataclasses.replace(rule_set, **{stage: others}))
    trace_format = "anvil" if stage.startswith("anvil") else "native"
    cases = [case for case in STORED if case[1] == rule_set.name and case[0].startswith(trace_format)]
    cases.sort(key=lambda case: "past-the-limit" in case[0])  # the one slow case comes last
    assert any(differs(*case) for case in cases)


def test_the_corpus_is_only_ever_added_to():
    if not (ROOT / ".git").exists():
        pytest.skip("only git knows what was stored before")

    def git(*arguments):
        return subprocess.check_output(
            ["git", *arguments, "--no-renames", "--name-only", "--", CASES], cwd=ROOT
        ).split()

    assert git("log", "--diff-filter=MD", "--format=") + git("diff", "--diff-filter=MD", "HEAD") == []


def test_the_docs_explain_every_code():
    table = (ROOT / "docs/reference" / "rules.md").read_text().partition("## Reasons\n")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"(?m)^\| (`[^|]+)\|", table))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(Code)


def test_only_the_verdicts_package_gives_reasons():
    outside = [path for path in (ROOT / "analyzers").rglob("*.py") if path.parent.name != "verdicts"]
    # Reason(**...) only loads one that a receipt holds.
    assert [path.name for path in outside if re.search(r"\bReason\((?!\*\*)", path.read_text())] == []
