import json

import pytest

from markertrace.plans.api.keys import Redactor


@pytest.mark.parametrize("key", ["sk-abc12345", "averyplainlongkey", 'quo"ted-1', "back\\slash-1", "ends-in-1\\"])
def test_a_distinctive_key_goes_from_every_kind_of_text_and_json_stays_json(key):
    redactor = Redactor(key)
    for redact in (redactor.in_evidence, redactor.in_command, redactor.in_error_page):
        assert redact(f"x{key}x".encode()) == b"x[api-key]x"
        assert json.loads(redact(json.dumps({"said": key}).encode())) == {"said": "[api-key]"}


def test_an_ordinary_word_stays_in_evidence_and_goes_from_commands_and_error_pages():
    redactor, text = Redactor("1234"), b"[1234, 51234]"
    assert redactor.in_evidence(text) == text
    assert redactor.in_command(text) == b"[[api-key], 51234]"
    assert redactor.in_error_page(text) == b"[[api-key], 5[api-key]]"


@pytest.mark.parametrize("key", ["key", "api-key", "EMPTY"])
def test_a_second_pass_changes_nothing_and_the_key_can_be_put_back(key):
    redactor = Redactor(key)
    stored = redactor.in_command_text(f"token={key}")
    assert stored == redactor.in_command_text(stored) == "token=[api-key]"
    assert redactor.put_back(stored) == f"token={key}"


def test_without_a_key_nothing_is_replaced():
    assert Redactor(None).in_command(b"a, b") == Redactor("").in_error_page(b"a, b") == b"a, b"
