"""The one trace from a real GPU, replayed as a reviewer would: from the checkout, with nothing installed."""

import json
import subprocess
import sys

from tests.conftest import ROOT


def replay(evidence, folder, *flags, response=None):
    files = ["--logs", evidence / "serving-worker-traces.log", "--startup-logs", evidence / "startup-receipts.log"]
    files += ["--response", response or evidence / "response.json", "--output", folder / "receipt.json"]
    command = [sys.executable, "-S", "-E", "analyzers/analyze.py", *files, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stderr == ""
    return result, json.loads((folder / "receipt.json").read_text())


def test_under_its_frozen_rules_it_is_unknown(evidence, tmp_path):
    result, receipt = replay(evidence, tmp_path)
    published = json.loads((evidence / "public-replay-result-2.json").read_text())
    assert (result.returncode, receipt["rules"]) == (1, "exact/1")
    for key in ("status", "logs_sha256", "startup_logs_sha256", "response_sha256"):
        assert receipt[key] == published[key]
    assert "76 tokens were committed and 75 returned" in result.stdout


def test_under_stop_aware_rules_index_64_is_forced(evidence, tmp_path):
    result, receipt = replay(evidence, tmp_path, "--rules", "stop-aware", "--request", evidence / "request.json")
    (entry,) = receipt["requests"]
    (close,) = entry["closes"]
    assert (result.returncode, receipt["reanalysis"], close["index"], close["verdict"]) == (0, True, 64, "forced")
    assert [(r["rank"], r["saw"], r["stores_kept"], r["stores"]) for r in close["ranks"]] == [
        (0, "store", 1, 7),
        (1, "store", 1, 7),
    ]
    assert [finding["code"] for finding in entry["findings"]] == ["post_stop_tail"]


def test_without_prompt_token_ids_the_field_is_named(evidence, tmp_path):
    response = json.loads((evidence / "response.json").read_text())
    del response["prompt_token_ids"]
    (tmp_path / "response.json").write_text(json.dumps(response))
    result, _ = replay(evidence, tmp_path, "--rules", "stop-aware", response=tmp_path / "response.json")
    assert result.returncode == 1
    assert "response.json has no prompt_token_ids" in result.stdout
