"""Evidence written by hand, in both formats, for faults that a real server will not produce on demand.

    traced("r r X! a $")

O opens reasoning, X closes it, r is reasoning, a answer, p a steering phrase, $ a stop token. T and t open and close a
tool call, E and S end and start a turn, x1 x2 are a close of two tokens, and 0 is token 0. "!" marks a store on the
token's own row; on 0 the stored token is X. What follows $ was committed, and never returned.

With a `suffix`, the log has the server's record too. With `masked=True`, it is a log of markers only.
"""

import copy
import json
from dataclasses import dataclass, replace

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import InMemory
from markertrace.format import records
from markertrace.format.anvil import ANVIL_SENTINEL
from markertrace.format.bodies import KIND_OF_TYPE, Commit, End, MaskedCommit, Resume, Settings, StoreRow, Stores
from markertrace.format.header import Build, Header, Markers, SelftestSummary
from markertrace.format.masking import marker_lead, marks_in, structural_ids
from markertrace.format.names import request_name
from markertrace.format.served import OUTPUT, ServedOutput

IDS = {"0": 0, "r": 1, "a": 2, "p": 3, "$": 9, "O": 100, "X": 101}
IDS |= {"T": 102, "t": 103, "x1": 104, "x2": 105, "E": 106, "S": 107}
ROLES = {"turn_start": [107], "turn_end": [9, 106], "tool_start": [102], "tool_end": [103]}


def ids(words):
    return [IDS[word.rstrip("!")] for word in words.split()]


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Evidence:
    lines: list
    responses: list

    @property
    def log(self):
        return b"".join(self.lines)

    @property
    def jsonl(self):
        return b"".join(compact(response) + b"\n" for response in self.responses)

    def __add__(self, other):
        return Evidence(self.lines + other.lines, self.responses + other.responses)

    def write(self, folder):
        """Returns the log's path and the responses'."""
        (folder / "worker.log").write_bytes(self.log)
        (folder / "responses.jsonl").write_bytes(self.jsonl)
        return folder / "worker.log", folder / "responses.jsonl"

    def receipt(self, **options):
        inputs = {"logs": InMemory("worker.log", self.log), "responses": InMemory("responses.jsonl", self.jsonl)}
        return analyze(**inputs | {"rules": "stop-aware"} | options).document()

    def entry(self, **options):
        return self.receipt(**options)["requests"][0]

    def without(self, **wanted):
        """Drops the lines whose fields all have these values."""
        kept = [line for line in self.lines if not _matches(line, wanted)]
        assert len(kept) < len(self.lines), f"no line has {wanted}"
        return replace(self, lines=kept)

    def edited(self, change, **wanted):
        """Calls `change` on the JSON of each such record, and seals the result as a tracer would have."""
        lines, waiting = [], []
        for line in self.lines:
            if not _matches(line, wanted):
                lines.append(line)
            elif line.startswith(ANVIL_SENTINEL):
                value = json.loads(line[len(ANVIL_SENTINEL) :])
                change(value)
                lines.append(ANVIL_SENTINEL + compact(value) + b"\n")
            else:
                waiting.append(parsed(line))
                if not waiting[-1].kind.endswith("+"):
                    value = json.loads(b"".join(part.body for part in waiting))
                    change(value)
                    whole = waiting[0]._replace(kind=waiting[-1].kind, body=compact(value))
                    lines += records.lines(*whole, prefix=prefix_of(line))
                    waiting = []
        assert lines != self.lines, f"nothing changed in {wanted}"
        return replace(self, lines=lines)

    def with_response(self, change):
        responses = copy.deepcopy(self.responses)
        change(responses[0])
        return replace(self, responses=responses)


def prefix_of(line):
    return records.SERVER_PREFIX if line.startswith(records.SERVER_PREFIX) else records.PREFIX


def parsed(line):
    """A worker's line or the server's."""
    return records.parse(line, prefix_of(line))


def _matches(line, wanted):
    if line.startswith(ANVIL_SENTINEL):
        fields = json.loads(line[len(ANVIL_SENTINEL) :])
    else:
        record = parsed(line)
        rank = None if record.kind.startswith(OUTPUT) else record.rank
        fields = record._asdict() | {"rank": rank, "kind": record.kind.rstrip("+")}
    return all(fields.get(key) == value for key, value in wanted.items())


@dataclass(frozen=True)
class Story:
    output: str
    prompt: str = "O"
    budget: int | None = 2
    max_tokens: int | None = None  # by default the cap is what ends an output with no $
    ranks: int = 2
    forced_end: str = "X"
    natural_end: str = "X"
    id: str = "chatcmpl-1"
    serial: int = 1
    engine: str = "0123abcd"
    quiet: str = "L"  # what a rank saw of a row with no store
    before_preemption: str | None = None  # what it had committed by then; the scheduler keeps what `output` shares
    suffix: str | None = None
    time: int | None = None
    masked: bool = False
    stop_string_after: int | None = None  # a count of tokens

    @property
    def tokens(self):
        return ids(self.output)

    @property
    def received(self):
        if self.stop_string_after is not None:
            return self.tokens[: self.stop_string_after]
        return self.tokens[: self.tokens.index(9) + 1] if 9 in self.tokens else self.tokens[: self.cap]

    @property
    def cap(self):
        return self.max_tokens or (999_999 if 9 in self.tokens else len(self.tokens))

    @property
    def stores(self):
        words = enumerate(self.output.split())
        return {index: IDS[word[:-1]] or IDS["X"] for index, word in words if word.endswith("!")}

    @property
    def ending(self):
        if self.stop_string_after is not None:
            return {"finish_reason": "stop", "stop_reason": "END"}
        return {"finish_reason": "stop" if 9 in self.received else "length"}

    @property
    def markers(self):
        return Markers(ids("O"), ids(self.forced_end), ids(self.natural_end))

    def marks(self, tokens):
        return marks_in(tokens, self.markers, structural_ids([9], ROLES))

    def response(self):
        choice = {"index": 0, "message": {"content": ""}, "token_ids": self.received} | self.ending
        return {"id": self.id, "object": "chat.completion", "choices": [choice], "prompt_token_ids": ids(self.prompt)}


def traced(output, anvil=False, **details):
    story = Story(output, **details)
    write = _anvil_lines if anvil else _native_lines
    lines = [line for rank in range(story.ranks) for line in write(story, rank)]
    if anvil and story.serial == 1:
        lines.insert(
            0, ANVIL_SENTINEL + compact({"schema": "marker-trace/v1", "kind": "gpu_selftest", "passed": True}) + b"\n"
        )
    if story.suffix:
        lines += _server_lines(story)
    return Evidence(lines, [story.response()])


def plain(evidence, usage=True):
    """The responses as clients get them that do not ask for token ids."""
    responses = copy.deepcopy(evidence.responses)
    for response in responses:
        counts = {"prompt_tokens": len(response.pop("prompt_token_ids"))}
        counts["completion_tokens"] = sum(len(choice.pop("token_ids")) for choice in response["choices"])
        response["usage"] = counts if usage else None
    return replace(evidence, responses=responses)


def header(story):
    sources = {"vllm/v1/worker/gpu/sample/thinking_budget.py": "0" * 64}
    build = Build(vllm="0.35.0", releases=["0.35.0"], unlisted=False, patches=[], sources=sources)
    gates = {"marker": "passed", "sampling": "passed"}
    return Header(
        build=build,
        ranks=story.ranks,
        topology={"tp": story.ranks, "sharded": False},
        markers=story.markers,
        tokens="markers" if story.masked else "all",
        shaping=[],
        roles=ROLES,
        device={"type": "cuda", "name": "a made-up GPU"},
        selftest=SelftestSummary(status="passed", device="cuda", gates=gates, sources_sha256=build.sources_sha256),
    ).to_json()


def _native_lines(story, rank):
    process, head = f"{story.engine}.{rank}.aaaaaa", header(story)
    lines = records.lines(process, 0, "selftest", "-", 1, 0, compact(head["selftest"] | {"device": head["device"]}))
    lines += records.lines(process, 1, "header", "-", 0, 0, compact(head))
    own = []
    for body in _bodies(story):
        kind, name = KIND_OF_TYPE[type(body)], request_name(story.id)
        own += records.lines(process, 9 + len(own), kind, name, story.serial, len(own), compact(body.to_json()))
    return lines + own


def _server_lines(story):
    record = ServedOutput(story.suffix, story.time, len(story.received), **story.ending)
    if story.masked:
        record = record._replace(marks=story.marks(story.received), stop_reason=record.stop_reason and "")
    else:
        record = record._replace(digest=records.digest_of(story.received))
    place = f"{story.engine}.0.ffffff", story.serial, OUTPUT, request_name(story.id), story.serial, 0
    return records.lines(*place, compact(record.to_json()), records.SERVER_PREFIX)


def _bodies(story):
    prompt, tokens = ids(story.prompt), story.tokens
    last_open, last_close = (max(records.occurrences(prompt, ids(m)), default=-1) for m in ("O", story.natural_end))
    digest = records.prompt_digest(records.pack_tokens(prompt))
    settings = Settings(
        len(prompt), digest, last_open, last_close, story.budget, story.cap, 1 << 20, [9], False, 1.0, 0
    )
    settings = replace(settings, suffix=story.suffix, time=story.time)
    if story.suffix:  # the first release wrote neither
        turn_after_open = last_open >= 0 and IDS["S"] in prompt[last_open:]
        settings = replace(settings, lead=marker_lead(prompt, story.markers), turn_after_open=turn_after_open)
    yield replace(settings, masked=True, prompt_digest=None) if story.masked else settings
    first = 0
    if story.before_preemption is not None:
        earlier = replace(story, output=story.before_preemption)
        yield from _commits(earlier, settings, 0)
        while first < min(len(tokens), len(earlier.tokens)) and earlier.tokens[first] == tokens[first]:
            first += 1
        yield Resume(len(prompt) + first)
    yield from _commits(story, settings, first)
    yield End(len(prompt) + len(tokens), steps=None if story.masked else len(tokens))


def _commits(story, settings, start):
    tokens, stores, prompt = story.tokens, story.stores, settings.prompt_length
    state = story.budget or 0, settings.last_open, settings.last_close
    size = 2 if len(tokens) < 100 else 100
    for first in range(start, len(tokens), size):
        indices = range(first, min(first + size, len(tokens)))
        if rows := [StoreRow(i + 1, prompt + i, 0, 1, stores[i], 1.5, 0.25, 1, *state) for i in indices if i in stores]:
            yield Stores(
                [row._replace(step=None, logit=None, top_token=None) for row in rows] if story.masked else rows
            )
        observations = "".join("F" if i in stores else story.quiet for i in indices)
        if story.masked:
            shown = set(story.marks(tokens[: indices.stop])) - set(story.marks(tokens[:first]))
            shown |= {(i, tokens[i]) for i in indices if stores.get(i) == tokens[i]}
            yield MaskedCommit(prompt + first, observations, [(prompt + i, token) for i, token in sorted(shown)])
        else:
            yield Commit(prompt + first, observations, tokens[first : first + size])


def _anvil_lines(story, rank):
    history, stores = ids(story.prompt), story.stores
    prompt, budget = len(history), -1 if story.budget is None else story.budget
    positions = {str(marker): list(records.occurrences(history, [marker])) for marker in ids("O X")}

    def line(kind, **fields):
        common = {"schema": "marker-trace/v1", "kind": kind, "rank": rank, "request": story.serial, "slot": 3}
        return ANVIL_SENTINEL + compact(common | fields) + b"\n"

    yield line("request_start", prompt_length=prompt, budget=story.budget, max_tokens=story.cap)
    for index, token in enumerate(story.tokens):
        at, stored = prompt + index, stores.get(index, -1)
        before = {"total_len": at, "budget": budget, "markers": positions}
        positions = {key: [*found, at] if key == str(token) else found for key, found in positions.items()}
        forced = int(stored >= 0)
        yield line(
            "step",
            step=index + 1,
            **dict.fromkeys(("before_budget", "after_budget", "before_commit"), before),
            after_commit={"total_len": at + 1, "budget": budget, "markers": positions},
            expanded_mapping=[3],
            local_positions=[0],
            effective_positions=[at],
            force_rows=[[int(story.quiet != "N"), forced, stored, 0, -1, at, index, -1]],
            marker_logits_before=[["-inf", 1.5]],
            marker_logits_after=[["-inf", 1e9 if stored == IDS["X"] else 1.5]],
            verified_count=1,
            verified_tokens=[token],
            selected_tokens=[token],
            counts_before_commit=[1, 0],
            counts_after_commit=[1, 0],
            last_sampled_token=token,
            boundary_enabled=True,
            boundary_metadata=[1, prompt, 0, prompt, prompt + story.cap, 1, 0],
            boundary_stop_tokens=[9],
            committed=[
                {"position": at, "token": token, "budget_store": forced, "stored_token": stored}
                | {"marker_matches_store": token == stored}
            ],
        )
    yield line("request_end", steps=len(story.tokens), prompt_length=prompt, generated=len(story.tokens))


def reasons(evidence, **options):
    return [reason["code"] for reason in evidence.entry(**options)["reasons"]]


def verdicts(evidence, **options):
    return [(close["index"], close["verdict"]) for close in evidence.entry(**options)["closes"]]


def findings(evidence, **options):
    return [(finding["code"], finding["index"]) for finding in evidence.entry(**options)["findings"]]
