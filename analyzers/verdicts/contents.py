"""Whether a request's records show other tokens than a response has, and whether that is certain.

A resumption voids commits before it. Of `commit, resume, commit, end`, only the second commit is certain. Of
`commit, commit` neither is, as a resumption may have followed that the log lacks.
"""

from __future__ import annotations

from markertrace.analyzers.facts.client import Choice
from markertrace.analyzers.facts.flaws import Flaw
from markertrace.analyzers.facts.native import RankRecords
from markertrace.format.bodies import Commit, End, Resume
from markertrace.format.masking import HIDDEN


def begin_alike(one: list[int], other: list[int]) -> bool:
    return one[: len(other)] == other[: len(one)]


def seems_to_differ(records: RankRecords, choice: Choice) -> bool:
    """Goes by the commits since the last resumption that was logged."""
    commits = _commits_since(records, Resume)
    has_gap = any(isinstance(record, Flaw) for record in records[1:])  # a lost start hides no later resumption
    if has_gap or _end_of(records) is None:
        return _contradict(commits[:-1], choice)  # the last commit is the likeliest to have been voided
    return surely_differs(records, choice)


def surely_differs(records: RankRecords, choice: Choice) -> bool:
    """Goes by the commits from which the records run to their end with no resumption, and no gap to hide one."""
    end = _end_of(records)
    commits = _commits_since(records, Resume, Flaw)
    if end is None or not commits:
        return False
    return end.length < len(choice.prompt) + len(choice.tokens) or _contradict(commits, choice)


def is_one_run(records: RankRecords) -> bool:
    """They reach their end with no resumption and no gap, so every commit in them is certain."""
    return _end_of(records) is not None and not any(isinstance(record, Resume | Flaw) for record in records)


def _end_of(records: RankRecords) -> End | None:
    last = records[-1] if records else None
    return last if isinstance(last, End) else None


def _commits_since(records: RankRecords, *kinds: type) -> list[Commit]:
    """Those after the last record of any of these kinds."""
    commits: list[Commit] = []
    for record in records:
        if isinstance(record, kinds):
            commits = []
        elif isinstance(record, Commit):
            commits.append(record)
    return commits


def _contradict(commits: list[Commit], choice: Choice) -> bool:
    for commit in commits:
        if HIDDEN in commit.tokens:
            continue  # a log of markers only cannot show that the text differs
        index = commit.position - len(choice.prompt)
        if index < 0 or not begin_alike(commit.tokens, choice.tokens[index : index + len(commit.tokens)]):
            return True
    return False
