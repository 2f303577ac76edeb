"""What an identity command prints is compared before and after a swap or a switch."""

import asyncio
from pathlib import Path

import pytest

from markertrace.plans.recording.commands import run_query
from markertrace.plans.recording.events import CommandResult
from tests.plans.rig import restoration

#: As Compose warns of an unset variable.
WARNING = "echo time=$(date +%N) level=warning >&2"


def test_a_warning_with_the_time_in_it_does_not_fail_a_good_restoration(rig):
    rig.edit("swap.toml", '["cat", "identity.txt"]', f'["sh", "-c", "{WARNING}; cat identity.txt"]')
    assert rig.swap()[0] == 0
    assert restoration(rig) == ("restored", "passed")
    assert "level=warning" in (rig.out / "restoration.json").read_text()


def printed_by(script):
    return asyncio.run(run_query("identity", ["sh", "-c", script], 10, Path()))


@pytest.mark.parametrize(
    ("before", "after", "is_the_same"),
    [
        (f"{WARNING}; echo one", f"{WARNING}; echo two", False),
        ("echo one", "echo one >&2", False),
        ("echo one >&2", "echo two >&2", False),
        ("echo one >&2", "echo one >&2", True),
    ],
)
def test_standard_error_counts_only_where_there_is_nothing_else(before, after, is_the_same):
    assert printed_by(after).printed_the_same_as(printed_by(before)) == is_the_same


def test_a_releases_record_has_both_streams_in_one_text():
    stored = CommandResult("identity", None, "a warning\none")
    assert printed_by("echo a warning >&2; echo one").printed_the_same_as(stored)
    assert not printed_by("echo a warning >&2; echo two").printed_the_same_as(stored)
