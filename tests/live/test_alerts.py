"""The alert rules in examples/prometheus."""

import re
import subprocess

from markertrace.analyzers.findings.finding import CODES, Finding
from tests.conftest import ROOT
from tests.image.rig import require

EXAMPLE = ROOT / "examples" / "prometheus"
RULES = (EXAMPLE / "alerts.yml").read_text()


def promtool(*arguments):
    require("promtool")
    run = subprocess.run(["promtool", *arguments], cwd=EXAMPLE, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_configuration_is_valid():
    promtool("check", "config", "prometheus.yml")


def test_each_alert_fires_when_it_should_and_not_otherwise():
    tested = re.findall(r"alertname: (\w+)", (EXAMPLE / "alerts_test.yml").read_text())
    assert set(tested) == set(re.findall(r"alert: (\w+)", RULES))
    promtool("test", "rules", "alerts_test.yml")


def test_the_fault_alert_leaves_out_just_the_findings_that_are_no_faults():
    (left_out,) = re.findall(r'code![=~]"(.*?)"', RULES)
    assert set(left_out.split("|")) == {code for code in CODES if not Finding(code, None, "", "").is_fault}
