"""Stores the cases that are listed in this folder and not yet stored: python -m tests.corpus.recipes

A stored case is never written again, so read each new expected.json before you commit it. A new rule set gets a file
of its own in each case. The cases that no recipe makes are the faults that were reported as they stand.
"""

import gzip
import json

from tests.corpus.cases import CASES, EXPECTED, judged, names, outcomes
from tests.corpus.recipes.anvil import anvil_cases, anvil_details
from tests.corpus.recipes.common import in_either_format
from tests.corpus.recipes.native import native_details, native_matches, native_requests, native_starts
from tests.corpus.recipes.parts import Case
from tests.corpus.recipes.served import (
    by_id_alone,
    by_the_servers_record,
    failed_requests,
    with_anothers_trace,
    with_markers_only,
)

RULE_SETS = ("exact/1", "stop-aware/1")
#: These judge only our own format.
LATER_RULE_SETS = ("stop-aware/2",)


def recipes():
    groups = {
        "native": in_either_format(False) | native_starts() | native_requests() | native_matches() | native_details(),
        "anvil": in_either_format(True) | anvil_cases() | anvil_details(),
    }
    groups["native"] |= by_the_servers_record() | by_id_alone() | with_markers_only() | failed_requests()
    groups["native"] |= with_anothers_trace()
    for prefix, cases in groups.items():
        for name, case in cases.items():
            yield f"{prefix}-{name}", case if isinstance(case, Case) else Case(case)


def store(name, case):
    folder = CASES / name
    folder.mkdir(parents=True)
    (folder / "worker.log").write_bytes(case.evidence.log)
    if case.with_responses and case.evidence.responses:
        (folder / "responses.jsonl").write_bytes(case.evidence.jsonl)
    if case.requests:
        (folder / "requests.jsonl").write_bytes(case.requests)
    if case.zipped_padding:
        (folder / "worker.log.gz").write_bytes(gzip.compress(b"x" * case.zipped_padding, mtime=0))
    store_outcomes(name, ranks=list(range(case.ranks)), with_responses=case.with_responses)


def store_outcomes(name, ranks, with_responses):
    path, options = CASES / name / EXPECTED, {"with_responses": with_responses, "ranks": ranks}
    path.write_text(json.dumps(options))
    rule_sets = RULE_SETS if with_responses else RULE_SETS[1:]
    lines = ",\n".join(f"  {json.dumps(rules)}: {json.dumps(judged(name, rules))}" for rules in rule_sets)
    path.write_text(f'{json.dumps(options).removesuffix("}")}, "outcomes": {{\n{lines}\n}}}}\n')


def store_later_outcome(name, rules):
    path = CASES / name / f"outcome-{rules.replace('/', '-')}.json"
    path.write_text(json.dumps({rules: judged(name, rules)}) + "\n")
    print(f"Stored {path}")


if __name__ == "__main__":
    for name, case in recipes():
        if not (CASES / name).exists():
            store(name, case)
            print(f"Stored {CASES / name}")
    for name in names():
        for rules in LATER_RULE_SETS:
            if name.startswith("native") and rules not in outcomes(name):
                store_later_outcome(name, rules)
