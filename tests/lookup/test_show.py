"""What `markertrace show` tells an operator."""

import re
import subprocess
import sys
import time

import pytest

from tests.plans.rig import markertrace
from tests.traces import IDS, traced

ID = "chatcmpl-ticket"
FORCED = "r r X! a $"
WORDS = {"r": "hm", "a": "Yes", "p": "Enough.", "O": "<think>", "X": "</think>", "$": "<end>", "S": "<|im_start|>"}


def served(output, **details):
    return traced(output, **{"id": ID, "suffix": "0000000a", "time": 1_772_373_605} | details)


def write_tokenizer(folder, **words):
    from tokenizers import Tokenizer, models

    texts = {IDS[word]: text for word, text in (WORDS | words).items()}
    vocabulary = {texts.get(token, str(token)): token for token in range(max(IDS.values()) + 1)}
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.fixture
def show(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def run(evidence, *flags, request_id=ID):
        """The exit code, and the output with its wrapped lines joined."""
        (tmp_path / "server.log").write_bytes(evidence if isinstance(evidence, bytes) else evidence.log)
        code, printed = markertrace("show", request_id, "--logs", tmp_path / "server.log", *flags)
        return code, re.sub(r"\n {12}(?=\S)|(?<=[^.\n])\n(?=\S)", " ", printed)

    return run


def headings(printed):
    return [block.partition("\n")[0] for block in printed.split("\n\n") if "\n  When" in block]


def test_it_tells_the_whole_story_of_a_request(show, tmp_path):
    began = int(time.time()) - 62 * 60
    code, printed = show(served(FORCED, time=began), "--tokenizer", write_tokenizer(tmp_path))
    assert code == 0
    assert printed.splitlines() == [
        ID,
        "  Close 1   FORCED at token 2: the budget of 2 ran out; the model gave that token 25%.",
        '              before  "hm hm"',
        '              close   "</think>"',
        '              after   "Yes <end>"',
        "  Findings  none",
        "  Rests on  every rank's trace and the server's own record of what it returned, which agree (reconciled)",
        "  Output    5 tokens, 2 of them reasoning; the thinking budget was 2",
        "  Ended     with a stop token",
        f"  When      {time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(began))}, 62 minutes ago",
        "  Model     not named, on vLLM 0.35.0 (engine 0123abcd)",
    ]


def test_each_close_has_its_verdict_and_a_fault_its_finding(show):
    _, printed = show(served("r r X! a X a $"))
    assert re.findall(r"Close (\d) +(\w+) at token (\d)", printed) == [("1", "FORCED", "2"), ("2", "SAMPLED", "4")]
    assert "Finding   repeated_close: " in printed
    assert "Add --tokenizer" in printed


def test_a_forced_phrase_is_shown_with_its_close(show, tmp_path):
    _, printed = show(served("r r p! X! a $", forced_end="p X"), "--tokenizer", write_tokenizer(tmp_path))
    assert 'close   "Enough. </think>"' in printed


def test_text_that_was_never_returned_is_not_shown(show, tmp_path):
    _, printed = show(served("r r X! a p p $", stop_string_after=4), "--tokenizer", write_tokenizer(tmp_path))
    assert 'after   "Yes"\n' in printed
    assert "at one of the request's stop strings" in printed


def test_an_output_with_no_close_shows_its_last_words(show, tmp_path):
    _, printed = show(served("r " * 29 + "p", max_tokens=30, budget=None), "--tokenizer", write_tokenizer(tmp_path))
    assert f'Close     none\n              last    ... "{"hm " * 23}Enough."' in printed
    assert "cut off by the request's max_tokens" in printed


def test_hidden_tokens_stay_hidden(show, tmp_path):
    evidence = served("r " * 40 + "X! a a $", budget=40, masked=True)
    code, printed = show(evidence, "--tokenizer", write_tokenizer(tmp_path))
    assert code == 0
    assert "before  (40 tokens not logged)" in printed
    assert 'after   (2 tokens not logged) "<end>"' in printed


def test_text_stays_text_on_a_terminal(show, tmp_path):
    hostile = '"\n  Close 2\x1b]0;title\x07\x9b\u202e'
    odd_id = "a\x1b[2Jb"
    tokenizer = write_tokenizer(tmp_path, a=hostile)
    code, printed = show(served(FORCED, id=odd_id), "--tokenizer", tokenizer, request_id=odd_id)
    assert (code, headings(printed)) == (0, ["a\\x1b[2Jb"])
    assert r'after   "\"\n  Close 2\u001b]0;title\u0007\x9b\u202e <end>"' in printed
    assert show(served(FORCED), request_id=odd_id)[1].replace("\n", "").isprintable()


def test_an_id_that_only_begins_alike_is_not_shown_as_the_one_asked_for(show):
    _, printed = show(served(FORCED, id="chatcmpl-job_1"), request_id="job")
    assert headings(printed) == ["chatcmpl-job_1 (another request's id, unless this was a batch of chats)"]


@pytest.mark.parametrize("sent", ["ticket", "a ticket, with spaces", "t" * 100])
def test_every_choice_prompt_turn_and_twin_is_shown_for_a_bare_request_id(show, sent):
    names = [f"1_cmpl-{sent}-0", f"chatcmpl-{sent}", f"resp_{sent}_2", f"chatcmpl-{sent}", f"chatcmpl-{sent}2"]
    log = b"".join(served(FORCED, id=name, serial=n, suffix=f"{n:08x}").log for n, name in enumerate(names))
    code, printed = show(log, request_id=sent)
    assert code == 0
    assert set(headings(printed)) == {
        f"chatcmpl-{sent} (request 1 of 2 with this id)",
        f"chatcmpl-{sent} (request 2 of 2 with this id)",
        f"cmpl-{sent}, prompt 0, choice 1",
        f"resp_{sent}, turn 2",
    }


def test_an_older_log_gives_the_workers_verdicts_and_says_so(show):
    code, printed = show(traced(FORCED, id=ID))
    assert code == 0
    assert "When      not in the log" in printed
    assert "FORCED at token 2" in printed
    assert "(not reconciled)\n  Why       no_server_record: " in printed


def test_an_unknown_says_why_and_claims_nothing(show):
    code, printed = show(served(FORCED).without(kind="stores", rank=1))
    assert code == 1
    assert "Why       missing_record: " in printed
    assert not re.search("FORCED|SAMPLED|Ended|Findings", printed)


def test_a_request_in_flight_has_no_ending(show):
    _, printed = show(served("r r", max_tokens=99).without(kind="end").without(kind="output"))
    assert "Close     none so far\n" in printed and "Ended     not yet" in printed


def test_an_absent_id_gets_the_period_that_the_files_cover(show):
    evidence = served(FORCED, time=1_772_377_205) + served(FORCED, id="chatcmpl-b", serial=2)
    code, printed = show(evidence, request_id="chatcmpl-tick")
    assert code == 1
    assert printed.startswith("No request in this file has the id chatcmpl-tick.")
    assert re.search("began at 2026-03-01T14:00:05Z.* the last at 2026-03-01T15:00:05Z", printed)
    assert f"These names hold that id: {ID}." in printed
    assert f"random suffix: {ID}." in show(evidence, request_id=f"{ID}-0000000a")[1]
    assert "have no times" in show(traced(FORCED))[1]


def test_a_log_with_no_trace_says_how_to_get_one(show):
    code, printed = show(b"(APIServer pid=1) INFO started\n")
    assert code == 1
    assert "server.log holds vLLM's own log lines" in printed
    assert "MARKERTRACE=1" in printed


def test_a_file_that_cannot_be_read_is_named_beside_the_answer(show, tmp_path):
    (tmp_path / "server.log.1.zst").write_bytes(b"\x28\xb5\x2f\xfd\0")
    for request_id in (ID, "absent"):
        assert (
            "server.log.1.zst holds zstd"
            in show(served(FORCED), tmp_path / "server.log.1.zst", request_id=request_id)[1]
        )


def test_what_cannot_run_exits_2(show, tmp_path):
    assert show(served(FORCED), tmp_path / "missing")[0] == 2
    assert show(served(FORCED), "--tokenizer", tmp_path / "missing.json")[0] == 2
    assert show(served(FORCED), request_id=" ")[0] == 2
    assert markertrace("show", ID)[0] == 2


def test_an_empty_folder_is_named_as_the_cause(tmp_path):
    code, printed = markertrace("show", ID, "--logs", tmp_path)
    assert (code, "--logs holds no file" in printed) == (1, True)


def test_it_reads_standard_input():
    command = [sys.executable, "-m", "markertrace", "show", ID, "--logs", "-"]
    assert b"FORCED at token 2" in subprocess.check_output(command, input=served(FORCED).log)
