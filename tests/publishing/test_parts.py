"""Labels, logs, streams and marks, each by itself."""

import json
import random
import string

import pytest
from msgspec import inspect

from markertrace.bundles.layout import Role
from markertrace.bundles.verify import verify
from markertrace.format import records
from markertrace.format.names import request_name
from markertrace.plans.recording.events import Event
from markertrace.privacy import MARK_KEY
from markertrace.publishing.files import PublicFiles
from markertrace.publishing.labels import Labels
from markertrace.publishing.logs import PublicLogs
from markertrace.publishing.prompts import without_prompts
from markertrace.publishing.random_words import random_words
from markertrace.publishing.shapes import DOCUMENT_TYPES
from markertrace.publishing.values import PublicValues
from tests.plans.standin import DEMO, demo_exchange

#: Fields of ours whose text is a word that we chose, a hash, a time, a version or a patch's file.
UNMARKED = """
    after analyzer_sha256 answer at base_id base_settings before blob build_receipt_sha256 changes code config_files
    detail diff_id digest engine file files files_sha256 finding findings finish_reason format images labels layer name
    other_ids patches plan_sha256 platform platforms probability reasons receipt revision rules saved_requests
    schema selftest sha256 skipped status switch_sha256 ticks topology verdict version vllm_root what
"""


def unmarked_fields(info, name=None):
    if isinstance(info, inspect.Metadata) and MARK_KEY in (info.extra or {}):
        return
    if isinstance(info, inspect.StrType | inspect.AnyType):
        yield name
    for field in getattr(info, "fields", ()):
        yield from unmarked_fields(field.type, field.name)
    inner = [getattr(info, key, None) for key in ("type", "item_type", "key_type", "value_type")]
    for each in filter(None, [*inner, *getattr(info, "types", ())]):
        yield from unmarked_fields(each, name)


def test_each_text_field_of_our_documents_is_marked_or_known_to_need_no_mark():
    found = {name for kind in (Event, *DOCUMENT_TYPES.values()) for name in unmarked_fields(inspect.type_info(kind))}
    assert found == set(UNMARKED.split())


def test_a_known_value_is_found_whole_and_longest_first():
    labels = Labels()
    for value in ("node1", "node1-b", "x" * 70 + "1"):
        labels.learn("secret", value)
    labels.finish_learning()
    text = f"node1 node10 node1-b \\nnode1 在node1上 {'x' * 71}1 {'x' * 70}2"
    public = f"anon-secret-1 node10 anon-secret-2 \\nanon-secret-1 在anon-secret-1上 xanon-secret-3 {'x' * 70}2"
    assert labels.in_text(text) == public


def test_a_private_address_is_found_whatever_stands_before_it():
    labels = Labels()
    labels.finish_learning()
    text = "10.1.2.3-10.1.2.9 worker-10.4.5.6 ray_10.4.5.7 waiting...10.4.5.8 \\n10.4.5.9"
    assert "10." not in labels.in_text(text)
    assert labels.in_text("v10.3.0.26 1.10.3.0.26 110.1.2.3") == "v10.3.0.26 1.10.3.0.26 110.1.2.3"


def public_logs(response_id):
    values = PublicValues(drop_prompts=False)
    logs = PublicLogs(values)
    logs.learn_response_id(response_id, choices=16)
    values.labels.finish_learning()
    return values, logs


def test_a_lost_record_stays_lost_and_a_long_id_keeps_its_trace():
    lines = demo_exchange(40, request_name("x" * 200))[1].splitlines(True)
    public = list(map(records.parse, public_logs("x" * 200)[1].log(b"".join(lines[:1] + lines[2:])).splitlines()))
    assert {each.request for each in public} == {"anon-request-1"}
    assert [each.piece for each in public] == [records.parse(line).piece for line in lines[:1] + lines[2:]]


@pytest.mark.parametrize("response_id", ["cmpl-8c1f2e77aa01b3d4", "cmpl-1", "cmpl-" + "x" * 90])
@pytest.mark.parametrize("spelling", ["{}", "1_{}", "{}-0", "1_{}-0", "2_{}-3", "{}_1"])
def test_each_name_that_a_worker_gives_a_request_follows_the_responses_label(response_id, spelling):
    values, logs = public_logs(response_id)
    public_id = values.foreign({"id": response_id})["id"]
    public_log = logs.log(demo_exchange(40, request_name(spelling.format(response_id)))[1])
    assert {records.parse(line).request for line in public_log.splitlines()} == {spelling.format(public_id)}


def stream_of(pieces):
    deltas = [{"index": choice, "delta": {"content": piece}} for piece in pieces for choice in (0, 1)]
    return "".join(f"data: {json.dumps({'choices': [delta]})}\n\n" for delta in deltas).encode() + b"data: [DONE]\n\n"


def test_a_value_that_a_stream_cuts_up_is_labelled_or_found(tmp_path):
    files = PublicFiles(verify(DEMO))
    public = files.content("r.sse", Role.RESPONSE, stream_of(["Mail ", "ops", "@shop", ".example", " now"]))
    events = [json.loads(line[6:]) for line in public.splitlines() if line.startswith(b"data: {")]
    contents = [event["choices"][0]["delta"]["content"] for event in events]
    assert "".join(contents[0::2]) == "".join(contents[1::2]) == "Mail anon-address-1 now"

    key = stream_of(["Use ", "q7Xk2", "Zv9Lw", "4Hj8R", "t3Bn6", "Yp5"])
    assert files.content("key.sse", Role.RESPONSE, key) == key
    assert [each[:2] for each in files.values.suspects.secrets(tmp_path)] == [("key.sse", "q7Xk2Zv9Lw4Hj8Rt3Bn6Yp5")]


def test_a_request_loses_all_that_the_model_read_and_keeps_its_settings():
    settings = {"seed": 3, "stop": ["The end"], "tool_choice": "auto", "chat_template_kwargs": {"effort": "low"}}
    schema = {
        "type": "object",
        "definitions": {"bluebell": {"role": "bluebell"}},
        "properties": {"bluebell_id": {"type": "string", "enum": ["Bluebell"]}},
    }
    body = settings | {
        "messages": [{"role": "assistant", "content": [{"type": "text", "text": "<think>Bluebell"}]}],
        "tools": [{"type": "function", "function": {"name": "bluebell", "parameters": schema}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "bluebell", "schema": schema}},
    }
    body["structured_outputs"] = {"json": schema | {"question": "bluebell"}}
    assert "luebell" not in json.dumps(without_prompts({"chat_template_kwargs": {"question": "Bluebell"}}))
    public = without_prompts(body)
    assert "bluebell" not in json.dumps(public).lower() and settings.items() <= public.items()
    assert public["messages"][0]["content"][0]["text"].endswith(" <think>")


LETTERS, DIGITS = string.ascii_letters, string.digits


@pytest.mark.parametrize(
    "alphabet", [LETTERS + DIGITS, LETTERS, LETTERS[:26] + DIGITS, "abcdef" + DIGITS, LETTERS + DIGITS + "-_"]
)
def test_nearly_every_random_word_of_32_characters_is_found(alphabet):
    chance = random.Random(0)
    words = ["".join(chance.choices(alphabet, k=32)) for _ in range(1000)]
    assert sum(any(random_words(f"key: {word}.")) for word in words) >= 995


def test_names_numbers_and_paths_are_no_random_words():
    text = f"""
        Qwen3-235B-A22B-Instruct-2507-FP8 DeepSeek-R1-Distill-Llama-70B getElementsByTagNameNS {LETTERS}
        vllm/v1/worker/gpu/sample/thinking_budget 31415926535897932384626433 1.1754943508222875e-38 {"ab" * 20}
        VLLM_WORKER_MULTIPROC_METHOD Donaudampfschifffahrtsgesellschaft {"-" * 40} 2026-12-25T17
    """
    assert list(random_words(text)) == []
