import bz2
import gzip
import json
import lzma

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.inputs import sources
from tests.analyzer.carriers import BYTE_CARRIERS, CARRIERS, carried
from tests.traces import Evidence, compact, traced

TWO = traced("r r X! a $") + traced("r X a $", id="second", serial=2)


def requests_of(folder, log, responses, rules="stop-aware", **options):
    (folder / "log").write_bytes(log)
    (folder / "responses").write_bytes(responses)
    receipt = analyze(logs=[folder / "log"], responses=[folder / "responses"], rules=rules, **options)
    return receipt.document()["requests"]


def jsonl(values):
    return b"".join(compact(value) + b"\n" for value in values)


@pytest.mark.parametrize("block", [1 << 20, 4099])
@pytest.mark.parametrize("name", CARRIERS)
def test_our_format_reads_the_same_in_every_carrier(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(sources, "BLOCK", block)
    assert TWO.receipt()["status"] == "reconciled"
    assert requests_of(tmp_path, carried(name, TWO.log), jsonl(TWO.responses)) == TWO.receipt()["requests"]


@pytest.mark.parametrize("name", CARRIERS)
def test_the_gpu_evidence_reads_the_same_in_every_carrier(tmp_path, evidence, name):
    log, response = ((evidence / file).read_bytes() for file in ("serving-worker-traces.log", "response.json"))
    clean = requests_of(tmp_path, log, response, startup_logs=[evidence / "startup-receipts.log"])
    (tmp_path / "startup").write_bytes(carried(name, (evidence / "startup-receipts.log").read_bytes()))
    assert clean[0]["closes"][0]["verdict"] == "forced"
    assert requests_of(tmp_path, carried(name, log), response, startup_logs=[tmp_path / "startup"]) == clean


@pytest.mark.parametrize("anvil", [False, True])
def test_two_server_starts_in_one_file(anvil):
    both = traced("r r X! a $", anvil) + traced("r X a $", anvil, id="second", engine="ffffffff")
    assert [entry["closes"][0]["verdict"] for entry in both.receipt()["requests"]] == ["forced", "sampled"]


def test_folders_are_read_in_natural_order(tmp_path):
    evidence = sum((traced("r " * n + "X a $", True, serial=n, budget=20) for n in range(1, 12)), Evidence([], []))
    for folder, items in (("logs", evidence.lines), ("responses", map(compact, evidence.responses))):
        (tmp_path / folder).mkdir()
        for number, content in enumerate(items):
            (tmp_path / folder / f"part-{number}").write_bytes(content)
    assert analyze(logs=[tmp_path / "logs"], responses=[tmp_path / "responses"]).status == "reconciled"


def sse(response):
    (choice,) = response["choices"]
    chunks = [
        {"prompt_token_ids": response["prompt_token_ids"], "choices": [{"index": 0, "delta": {"role": "assistant"}}]}
    ]
    chunks += [{"choices": [{"index": 0, "delta": {}, "token_ids": [token]}]} for token in choice["token_ids"]]
    chunks[-1]["choices"][0]["finish_reason"] = choice["finish_reason"]
    chunks.append({"choices": [], "usage": {"completion_tokens": len(choice["token_ids"])}})
    return b"".join(b"data: %s\n\n" % compact({"id": response["id"]} | c) for c in chunks) + b": ping\ndata: [DONE]\n\n"


HEAD = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n"
RESPONSE_FORMS = {
    "indented, one after another": lambda rs: b"\n".join(json.dumps(r, indent=2).encode() for r in rs),
    "run together": lambda rs: b"".join(map(compact, rs)),
    "a list": lambda rs: json.dumps(rs, indent=1).encode(),
    "batch": lambda rs: jsonl(
        {"custom_id": r["id"], "response": {"status_code": 200, "body": r}, "error": None} for r in rs
    ),
    "sse": lambda rs: b"".join(map(sse, rs)),
    "curl -i": lambda rs: b"".join(HEAD + compact(r) + b"\n" for r in rs),
    "curl -i, streamed": lambda rs: b"".join(HEAD + sse(r) for r in rs),
    "curl -i, appended": lambda rs: b"".join(HEAD + compact(r) for r in rs),
    "curl -i, indented": lambda rs: b"".join(HEAD + json.dumps(r, indent=1).encode() for r in rs),
    "fenced": lambda rs: b"".join(b"```json\n%s\n```\n" % json.dumps(r, indent=1).encode() for r in rs),
    "a title": lambda rs: b"Responses of the second try\n\n" + jsonl(rs),
} | {name: lambda rs, wrap=wrap: wrap(jsonl(rs)) for name, wrap in BYTE_CARRIERS.items()}


@pytest.mark.parametrize("name", RESPONSE_FORMS)
def test_responses_read_the_same_in_every_form(tmp_path, name):
    assert requests_of(tmp_path, TWO.log, RESPONSE_FORMS[name](TWO.responses)) == TWO.receipt()["requests"]


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (compact(TWO.responses[0])[:-9] + b"\n", "malformed_response"),
        (compact(TWO.responses[0]).replace(b'"index":0', b'"index":1,"index":0') + b"\n", "malformed_response"),
        (b'{"custom_id":"a","response":null,"error":{"message":"no"}}\n', "request_refused"),
        (b"".join(sse(TWO.responses[0]).splitlines(keepends=True)[:6]), "incomplete_response"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}\n", "past_limit"),
        (b'{"a":' + b"[" * 100_000 + b"}\n", "past_limit"),
    ],
    ids=["cut", "duplicate key", "batch error", "cut stream", "deep", "very deep"],
)
def test_a_damaged_response_leaves_its_neighbour_alone(tmp_path, first, code):
    damaged, neighbour = requests_of(tmp_path, TWO.log, first + jsonl(TWO.responses[1:]), "stop-aware/1")
    assert (damaged["reasons"][0]["code"], neighbour["status"]) == (code, "reconciled")


def test_an_http_error_is_a_refused_request(tmp_path):
    error = b"HTTP/1.1 502 Bad Gateway\r\n\r\n<html>upstream died</html>\n"
    entry, following = requests_of(tmp_path, TWO.log, error + HEAD + compact(TWO.responses[0]), "stop-aware/1")
    assert following["status"] == "reconciled"
    assert entry["reasons"][0]["code"] == "request_refused"
    assert "502" in entry["reasons"][0]["message"]


@pytest.mark.parametrize("anvil", [False, True])
@pytest.mark.parametrize(
    ("carrier", "sign", "setting"),
    [
        ("ray", b"", "RAY_DEDUP_LOGS=0"),
        ("journald", b"Dec 25 11:27:39 host systemd-journald[1]: Suppressed 9 messages from unit\n", "LogRateLimit"),
        ("journald", b"Dec 25 11:27:39 host unit[17]: [1.2K blob data]\n", "--all"),
    ],
)
def test_a_carrier_that_lost_records_is_named_with_its_setting(tmp_path, anvil, carrier, sign, setting):
    evidence = traced("r r X! a $", anvil).without(**({"step": 2} if anvil else {"kind": "stores"}))
    (entry,) = requests_of(tmp_path, carried(carrier, evidence.log) + sign, jsonl(evidence.responses))
    assert setting in entry["reasons"][0]["message"]


def test_an_altered_line_is_located(tmp_path):
    evidence = traced("r r X! a $", ranks=1)
    (entry,) = requests_of(tmp_path, b"a title\n" + evidence.log.replace(b'"FL"', b'"LL"'), jsonl(evidence.responses))
    assert "the first at log line 7" in entry["reasons"][0]["message"]


@pytest.mark.parametrize(
    ("log", "held"),
    [
        (b"", "nothing"),
        (b"(APIServer pid=1) INFO started\n", "vLLM's own log lines"),
        (jsonl(TWO.responses), "an API response"),
        (b"PK\x03\x04....", "a zip archive"),
        (json.dumps([{"schema": "marker-trace/v1", "kind": "step"}], indent=1).encode(), "pass the .log file"),
        (TWO.log.decode().encode("utf-16-le"), "UTF-16"),
    ],
    ids=["empty", "untraced", "response", "zip", "records as json", "utf-16 with no mark"],
)
def test_a_file_with_no_trace_says_what_it_holds(tmp_path, log, held):
    reason = requests_of(tmp_path, log, jsonl(TWO.responses))[0]["reasons"][0]
    assert reason["code"] == "no_trace"
    assert held in reason["message"]
    assert "MARKERTRACE=1" in reason["message"]


def test_a_cut_gzip_file_gives_what_it_still_holds(tmp_path):
    first, second = requests_of(tmp_path, gzip.compress(TWO.log, 0)[:-900], jsonl(TWO.responses))
    assert first["status"] == "reconciled"
    assert "gzip file that is cut" in second["reasons"][0]["message"]


@pytest.mark.parametrize(
    ("limit", "log"),
    [
        ("MAX_LINE", b"x" * 3_000_000),
        ("RATIO_ALLOWANCE", gzip.compress(b"\n" * 30_000_000)),
        ("RATIO_ALLOWANCE", lzma.compress(b"\n" * 3_000_000, preset=0)),
        ("RATIO_ALLOWANCE", bz2.compress(b"\n" * 3_000_000)),
    ],
    ids=["line", "gzip bomb", "xz bomb", "bzip2 bomb"],
)
def test_input_past_a_limit_is_refused_before_its_end(tmp_path, monkeypatch, limit, log):
    monkeypatch.setattr(sources, limit, 1 << 20)
    _, responses = TWO.write(tmp_path)
    (tmp_path / "log").write_bytes(log)
    receipt = analyze(logs=[tmp_path / "log"], responses=[responses]).document()
    assert (receipt["status"], receipt["reasons"][0]["code"], receipt["logs_sha256"]) == ("unknown", "past_limit", None)
