import json

import pytest

from markertrace.analyzers.verdicts.codes import Code, Reason
from markertrace.errors import MarkertraceError
from markertrace.runtime_patches.live.switch import LiveMode, live_mode
from markertrace.runtime_patches.live.verdict import LiveClose, LiveVerdict


def test_an_observed_verdict_has_the_documented_keys():
    verdict = LiveVerdict(closes=[LiveClose(6, "forced", 0.13)], forced_indices=[6], reasoning_tokens=5, budget=5)
    assert verdict.to_json() == {
        "status": "observed",
        "closes": [{"index": 6, "verdict": "forced", "probability": 0.13}],
        "forced_indices": [6],
        "reasoning_tokens": 5,
        "findings": [],
        "reasons": [],
    }


def test_without_reasoning_no_number_is_left():
    verdict = LiveVerdict(
        closes=[LiveClose(6, "forced", 0.13)],
        forced_indices=[6],
        reasoning_tokens=5,
        findings=["repeated_close"],
        reasons=[Reason(Code.UNOBSERVED_ROW, "no rank observed index 9")],
    )
    reduced = verdict.to_json_without_reasoning()
    assert not any(character.isdigit() for character in json.dumps(reduced))
    assert (reduced["closes"], reduced["findings"]) == ([{"verdict": "forced"}], ["repeated_close"])


@pytest.mark.parametrize(
    ("environment", "mode"),
    [
        ({}, LiveMode.OFF),
        ({"MARKERTRACE": "1", "MARKERTRACE_LIVE": ""}, LiveMode.OFF),
        ({"MARKERTRACE_LIVE": "1"}, LiveMode.OUTPUTS),
        ({"MARKERTRACE": "1", "MARKERTRACE_LIVE": "metrics"}, LiveMode.METRICS),
        ({"MARKERTRACE": "0", "MARKERTRACE_LIVE": "1"}, LiveMode.OFF),
    ],
)
def test_the_switch(environment, mode):
    assert live_mode(environment) is mode


def test_another_value_of_the_switch_is_an_error():
    with pytest.raises(MarkertraceError, match="MARKERTRACE_LIVE is 'true'"):
        live_mode({"MARKERTRACE_LIVE": "true"})
