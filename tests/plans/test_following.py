"""Following a log gives what reading the whole of it gives, and reads each byte once."""

import asyncio
import contextlib
import os
import random

import pytest

from markertrace.analyzers.logs import GrowingLog, InMemory, trace_lines
from markertrace.format.records import NATIVE, NO_REQUEST
from markertrace.plans.capture import reader
from markertrace.plans.capture.follower import LogFollower
from markertrace.plans.recording.events import CandidateFacts, Replied, RunNote, Sending, TraceGap
from markertrace.plans.recording.journal import Journal
from markertrace.plans.recording.sender import Exchange
from markertrace.plans.spec.site import Site
from tests.analyzer.carriers import CARRIERS, carried
from tests.traces import Evidence, parsed, traced

FORCED, SAMPLED = "r r X! a $", "r X a $"


def evidence_of(response_id, serial, output=FORCED, **details):
    return traced(output, id=response_id, serial=serial, **details)


def startup(**details):
    return b"".join(line for line in traced(FORCED, **details).lines if parsed(line).request == NO_REQUEST)


def verdicts(log, *evidence):
    """For each response, its closes' verdicts, or the codes of why it has none."""
    responses = [response for each in evidence for response in each.responses]
    entries = Evidence([log], responses).receipt()["requests"]
    return [
        [reason["code"] for reason in entry["reasons"]] or [close["verdict"] for close in entry["closes"]]
        for entry in entries
    ]


class Run:
    """A follower and its journal. The test plays the sender and the server."""

    def __init__(self, folder, **site):
        self.log = folder / "logs" / "server.log"
        self.log.parent.mkdir()
        self.log.write_bytes(startup())
        self.journal = Journal(folder)
        self.journal.continue_in_memory()
        self.journal.record_after(CandidateFacts(format=NATIVE, ranks=2))
        self.follower = LogFollower(Site("http://127.0.0.1", **site or {"logs": [str(self.log)]}), self.journal)
        self.inspect()

    def inspect(self):
        return asyncio.run(self.follower.newest_start())

    def append(self, content, path=None):
        with (path or self.log).open("ab") as file:
            file.write(content)

    def send(self):
        number = self.journal.count(Sending) + 1
        self.journal.record_after(Sending(number, "case", f"case.{number:010x}", "request.json", traced=True))
        return self.journal.last(Sending)

    def reply(self, sending, response_id=None, choices=1):
        response_id = response_id or f"chatcmpl-{sending.request_id}"
        replied = Replied(sending.number, 200, 0.1, None, "response.json", response_id, choices)
        self.journal.record_after(replied)
        return Exchange(sending, replied, reply=None)

    def exchange(self, output=FORCED, **details):
        """The exchange, and its evidence, which is not in the log yet."""
        exchange = self.reply(self.send())
        return exchange, evidence_of(exchange.replied.response_id, exchange.sending.number, output, **details)

    def read(self, *exchanges):
        asyncio.run(self.follower.wait_for(exchanges, timeout_s=0))

    def excerpt(self, only=None):
        logs = self.follower.logs(only)
        return logs.startup.content + logs.trace.content

    def save(self):
        """The numbers of the requests whose traces are not whole, and the notes."""
        self.follower.save()
        gaps = [gap.number for gap in self.journal.events_of(TraceGap)]
        return gaps, [note.text for note in self.journal.events_of(RunNote)]


@pytest.fixture
def start_run(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(**site):
            run = Run(tmp_path, **site)
            stack.callback(run.journal.close)
            stack.callback(run.follower.save)
            return run

        yield start


@pytest.fixture
def run(start_run):
    return start_run()


@pytest.fixture
def parsed_chunks(monkeypatch):
    chunks, add = [], GrowingLog.add

    def noting_add(log, chunk):
        chunks.append(chunk)
        return add(log, chunk)

    monkeypatch.setattr(GrowingLog, "add", noting_add)
    return chunks


def in_parts(content, chance, count):
    cuts = sorted(chance.sample(range(1, len(content)), count - 1))
    return [content[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


# How much is read.


@pytest.mark.parametrize("given_as", ["file", "folder", "command"])
def test_each_byte_is_parsed_once(start_run, parsed_chunks, tmp_path, given_as):
    sites = {
        "file": {},
        "folder": {"logs": [str(tmp_path / "logs")]},
        "command": {"logs_command": ["cat", str(tmp_path / "logs/server.log")]},
    }
    run = start_run(**sites[given_as])
    for _ in range(5):
        exchange, evidence = run.exchange()
        run.append(evidence.log)
        run.read(exchange)
        run.read(exchange)
    assert b"".join(parsed_chunks) == run.log.read_bytes()
    assert run.save() == ([], [])


def test_a_late_request_costs_as_many_bytes_as_an_earlier_one(run, monkeypatch):
    counts, pread = [], os.pread

    def counting_pread(*arguments):
        content = pread(*arguments)
        counts[-1] += len(content)
        return content

    monkeypatch.setattr(reader.os, "pread", counting_pread)
    judged = []
    for _ in range(60):
        counts.append(0)
        exchange, evidence = run.exchange()
        run.append(evidence.log)
        run.read(exchange)
        judged.append(len(run.excerpt(only=[exchange])))
    assert 0 < counts[59] == counts[20]
    assert judged[59] == judged[20]
    assert verdicts(run.excerpt(only=[exchange]), evidence) == [["forced"]]


def test_an_id_that_only_the_reply_shows_needs_no_second_read(run, parsed_chunks):
    first, second = run.send(), run.send()
    evidence, bystander = evidence_of("chatcmpl-router", 1), evidence_of("chatcmpl-theirs", 2)
    run.append(evidence.log + bystander.log)
    run.read(run.reply(second))
    run.read(run.reply(first, "chatcmpl-router"))
    assert b"".join(parsed_chunks) == evidence.log + bystander.log
    assert verdicts(run.excerpt(), evidence) == [["forced"]]
    assert b"theirs" not in run.excerpt()


def test_choices_that_were_read_before_the_reply_showed_how_many_there_are(run):
    sending = run.send()
    last_choice = evidence_of(f"39_chatcmpl-{sending.request_id}", 1)
    run.append(last_choice.log)
    run.read()
    run.read(run.reply(sending, choices=40))
    assert set(last_choice.lines) <= set(run.excerpt().splitlines(keepends=True))


# Lines that come in parts.


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_carried_log_may_be_read_at_any_byte(run, carrier):
    pairs = [run.exchange(output) for output in (FORCED, SAMPLED)]
    exchanges, evidence = zip(*pairs, strict=True)
    content = carried(carrier, b"INFO up\n" + b"".join(each.log for each in evidence))
    run.log.write_bytes(b"")
    for part in in_parts(content, random.Random(carrier), 12):
        run.append(part)
        run.read(*exchanges)
    whole = b"".join(line + b"\n" for line in trace_lines(InMemory("log", content)) if parsed(line))
    assert set(run.excerpt().splitlines()) == set(whole.splitlines())
    assert verdicts(run.excerpt(), *evidence) == [["forced"], ["sampled"]]


def test_a_piece_that_comes_alone_is_joined_as_the_lines_before_it_show():
    line = traced(FORCED).lines[-1]
    log = GrowingLog("log")
    entries = carried("docker, cut small", b"up\n" + line).splitlines(keepends=True)
    assert [found for entry in entries for found in log.add(entry)] == [line.rstrip()]


def test_a_line_counts_as_damaged_only_while_it_is_half_written(run):
    exchange, evidence = run.exchange()
    run.append(evidence.log[:-20])
    run.read(exchange)
    assert run.save() == ([1], ["1 damaged lines of the log were left out."])
    run.append(evidence.log[-20:])
    run.read(exchange)
    assert run.save() == ([1], ["1 damaged lines of the log were left out."])  # nothing more was recorded
    assert verdicts(run.excerpt(), evidence) == [["forced"]]


def test_a_header_is_whole_if_each_of_its_lines_is_read_before_its_newline(run):
    header = traced(FORCED, engine="89abcdef").edited(lambda body: body.update(model="x" * 3000), kind="header")
    lines = [line for line in header.lines if parsed(line).kind.startswith("header")]
    for line in lines:
        for part in (line[:-1], b"\n"):
            run.append(part)
            run.read()
    assert len(lines) > 4 and b"".join(lines) in run.excerpt()


# Files that change.


def rename(run):
    run.log.rename(run.log.with_name(f"server.log.{len(os.listdir(run.log.parent))}"))
    run.log.touch()


def truncate(run):
    run.log.write_bytes(b"")


def remove(run):
    run.log.unlink()
    run.log.touch()


@pytest.mark.parametrize("rotate", [rename, truncate, remove])
@pytest.mark.parametrize("filler", [b"", b"INFO more than was there before\n" * 999], ids=["shorter", "longer"])
def test_a_rotation_between_reads_loses_nothing(run, rotate, filler):
    (first, before), (second, after) = run.exchange(), run.exchange(SAMPLED)
    run.append(before.log)
    run.read(first)
    rotate(run)
    run.append(after.log + filler)
    run.read(second)
    assert verdicts(run.excerpt(), before, after) == [["forced"], ["sampled"]]
    assert run.save() == ([], [])


@pytest.mark.parametrize("rotate", [rename, remove])
def test_lines_written_just_before_a_rotation_are_read_from_the_old_file(run, rotate):
    exchange, evidence = run.exchange()
    run.append(evidence.log.rstrip())
    rotate(run)
    run.read(exchange)
    assert verdicts(run.excerpt(), evidence) == [["forced"]]


def test_lines_that_a_truncation_took_unread_are_a_gap(run):
    exchange, evidence = run.exchange()
    run.append(b"".join(evidence.lines[:-3]))
    run.read(exchange)
    run.append(b"".join(evidence.lines[-3:]))
    truncate(run)
    run.read(exchange)
    assert run.save()[0] == [1]
    assert verdicts(run.excerpt(), evidence) != [["forced"]]


def test_the_last_inspection_finds_what_was_filled_in_behind_the_reader(run):
    """On NFS, what another host has written may show as zeros for a while."""
    exchange, evidence = run.exchange()
    filler = b"INFO\n" * 2000
    run.log.write_bytes(filler + bytes(len(evidence.log)) + filler)
    run.read(exchange)
    run.log.write_bytes(filler + evidence.log + filler)
    run.inspect()
    assert verdicts(run.excerpt(), evidence) == [["forced"]]


def test_a_command_that_prints_only_its_last_lines(start_run, tmp_path):
    run = start_run(logs_command=["tail", "-n", str(len(traced(FORCED).lines) + 3), str(tmp_path / "logs/server.log")])
    pairs = [run.exchange() for _ in range(3)]
    for exchange, evidence in pairs:
        run.append(evidence.log)
        run.read(exchange)
    assert verdicts(run.excerpt(), *(evidence for _, evidence in pairs)) == [["forced"]] * 3


@pytest.mark.parametrize("keeps_its_log", [True, False])
def test_a_restart_shows_and_the_requests_of_both_starts_stay(run, keeps_its_log):
    first_start = run.inspect()
    (first, before), (second, after) = run.exchange(), run.exchange(SAMPLED, engine="89abcdef")
    run.append(before.log)
    run.read(first)
    if not keeps_its_log:
        truncate(run)
    run.append(startup(engine="89abcdef") + after.log)
    run.read(second)
    assert verdicts(run.excerpt(), before, after) == [["forced"], ["sampled"]]
    assert (first_start.engine, run.inspect().engine) == ("0123abcd", "89abcdef")


# Ids that come twice.


@pytest.mark.parametrize("read_in_flight", [False, True])
def test_an_earlier_request_with_the_same_id_makes_the_match_ambiguous(run, read_in_flight):
    """The twins differ only in who closed, so with the earlier one left out, the wrong one could be taken."""
    other = run.send() if read_in_flight else None
    run.append(evidence_of("chatcmpl-reused", 1, "r r X a $", budget=9).log)
    run.read()
    if other:
        run.reply(other)
    sending = run.send()
    ours = evidence_of("chatcmpl-reused", 2)
    run.append(ours.log)
    exchange = run.reply(sending, "chatcmpl-reused")
    run.read(exchange)
    assert verdicts(run.excerpt(only=[exchange]), ours) == [["ambiguous_request"]]


def test_a_second_read_of_the_whole_log_holds_no_bystander_in_memory(run):
    run.append(evidence_of("chatcmpl-theirs", 1).log)
    run.read()
    run.send()
    run.inspect()
    assert run.follower._excerpt.unclaimed.claim(["chatcmpl-theirs"]) == []


def test_a_bystander_whose_id_begins_as_ours_stays_out(run):
    exchange = run.reply(run.send(), "chatcmpl-user")
    run.append(evidence_of("chatcmpl-user", 1).log + evidence_of("chatcmpl-user-4711", 2).log)
    run.read(exchange)
    assert b"chatcmpl-user " in run.excerpt() and b"4711" not in run.excerpt()


# All of it at once.


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_events_gives_the_entries_of_the_whole_log(start_run, tmp_path, seed):
    chance = random.Random(seed)
    run = start_run(logs=[str(tmp_path / "logs")])
    unwritten = {0: b"", 1: b""}  # each rank has its own file
    in_flight, done = [], []

    def write(rank, count):
        run.append(unwritten[rank][:count], run.log.with_name(f"rank-{rank}.log"))
        unwritten[rank] = unwritten[rank][count:]

    for serial in range(1, 25):
        sending = run.send() if chance.random() < 0.7 else None
        ids = [f"chatcmpl-router{chance.randrange(8)}", f"chatcmpl-not plain {chance.randrange(8)}"]
        if sending:
            ids.append(f"chatcmpl-{sending.request_id}")
        evidence = evidence_of(chance.choice(ids), serial, chance.choice([FORCED, SAMPLED]))
        if sending:
            in_flight.append((sending, evidence))
        for line in evidence.lines:
            unwritten[parsed(line).rank] += line
        write(chance.randrange(2), chance.randrange(6000))
        chance.shuffle(in_flight)
        while in_flight and (chance.random() < 0.4 or serial == 24):
            sending, evidence = in_flight.pop()
            done.append((run.reply(sending, evidence.responses[0]["id"]), evidence))
        if chance.random() < 0.6:
            run.read()
    for rank in unwritten:
        write(rank, len(unwritten[rank]))
    run.read()

    whole = b"".join(path.read_bytes() for path in run.log.parent.iterdir())
    everything = [evidence for _, evidence in done]
    assert verdicts(run.excerpt(), *everything) == verdicts(whole, *everything)
    for exchange, evidence in done:
        assert verdicts(run.excerpt(only=[exchange]), evidence) == verdicts(whole, evidence)
