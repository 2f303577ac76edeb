"""Every command's help has one form, and the terminal leads with the answer."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

from markertrace import source
from markertrace.cli import build_app
from markertrace.cli.help import JOBS
from markertrace.plans.spec.plan import shipped_plans
from tests.plans.rig import markertrace
from tests.plans.standin import DEMO, ROOT
from tests.released.rig import BUNDLES
from tests.traces import traced


def names_under(group, path=()):
    for name, command in getattr(group, "commands", {}).items():
        yield (*path, name)
        yield from names_under(command, (*path, name))


COMMANDS = list(names_under(typer.main.get_command(build_app())))


def help_of(*command):
    code, page = markertrace(*command, "--help")
    assert code == 0, page
    return page


def test_the_first_page_has_every_command_under_its_job():
    listed = re.findall(r"(?m)^  ([a-z]+)  ", help_of())
    assert listed == [name for names in JOBS.values() for name in names]
    assert sorted(listed) == sorted(command[0] for command in COMMANDS if len(command) == 1)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_has_one_form_and_an_example_with_real_flags(command):
    page = help_of(*command)
    assert page.startswith(f"Usage: markertrace {' '.join(command)} ")
    assert re.search(r"(?s)\n\nExample:\n.*\n\nOptions:\n.*  -h, --help +Show this help\.\n", page)
    assert "None" not in page and ("--out" in page.split("Options:")[1]) == bool(re.search("--out(put)?, --out", page))
    for example in page.split("Example:\n")[1].split("\n\n")[0].splitlines():
        words = shlex.split(example)[1:]
        assert tuple(words[: len(command)]) == command
        its_page = help_of(*(words[:2] if tuple(words[:2]) in COMMANDS else words[:1])).split("Options:")[1]
        assert command == ("serve",) or [word for word in words if word[:2] == "--" and word not in its_page] == []


def test_serve_lists_every_setting_and_run_every_plan():
    code = "".join(path.read_text() for name, path in source.image_files().items() if name.endswith(".py"))
    assert set(re.findall(r"MARKERTRACE_[A-Z_]*[A-Z]", code)) - {"MARKERTRACE_REHEARSAL"} == set(
        re.findall(r"MARKERTRACE_[A-Z_]+", help_of("serve"))
    )
    assert [name for name in shipped_plans() if name not in help_of("run")] == []


@pytest.mark.parametrize("flag", ["--out", "--output"])
@pytest.mark.parametrize(
    "command", [["analyze", DEMO], ["report", DEMO], ["budget", DEMO], ["bundle", "publish", BUNDLES / "failed"]]
)
def test_out_and_output_are_the_same(command, flag, tmp_path):
    assert markertrace(*command, flag, tmp_path / "result")[0] == 0
    assert (tmp_path / "result").exists()


@pytest.mark.parametrize("bundle", [DEMO, BUNDLES / "private", BUNDLES / "old-format", BUNDLES / "failed"])
def test_a_bundle_is_analyzed_as_its_run_did_with_nothing_installed(bundle):
    command = [sys.executable, "-S", "-E", ROOT / "analyzers/analyze.py", bundle, "--json"]
    done = subprocess.run(command, capture_output=True)
    receipt, sealed = json.loads(done.stdout), json.loads((bundle / "receipts/receipt.json").read_bytes())
    for key in ("status", "rules", "reanalysis", "logs_sha256", "response_sha256", "request_sha256"):
        assert receipt[key] == sealed[key]
    assert done.returncode == (sealed["status"] != "reconciled")


def test_a_folder_that_is_no_whole_bundle_is_refused(tmp_path):
    assert "--logs" in markertrace("analyze", DEMO / "logs")[1]
    assert markertrace("analyze", DEMO, "--logs", DEMO / "logs")[0] == 2
    assert "nothing to analyze" in markertrace("analyze", BUNDLES / "qualified")[1]
    copy = shutil.copytree(DEMO, tmp_path / "copy")
    (copy / "logs/trace.log").write_text("")
    assert markertrace("analyze", copy) == (
        1,
        f"markertrace: logs/trace.log is missing from {copy}, or is not as it was sealed. Get a fresh copy.\n",
    )
    (copy / "manifest.json").write_text("[]")
    assert "is damaged" in markertrace("analyze", copy)[1]


@pytest.mark.parametrize(
    ("evidence", "first_line"),
    [
        (traced("r r X! a $ a"), "The budget ended the reasoning: it forced the close."),
        (traced("r X a $"), "The model ended its reasoning by itself."),
        (traced("r", budget=None), "No reasoning was closed, by the budget or by the model."),
        (traced("r X a $").without(rank=1), "It is unknown whether the budget or the model ended the reasoning."),
        (
            traced("r r X! a $ a") + traced("r X a $", id="chatcmpl-2", serial=2).without(kind="request"),
            "The budget forced 1 close, and the model wrote no close by itself. 1 of 2 requests is unknown.",
        ),
    ],
)
def test_the_answer_comes_first_and_a_harmless_tail_is_no_finding(evidence, first_line, tmp_path):
    log, responses = evidence.write(tmp_path)
    printed = markertrace("analyze", "--logs", log, "--response", responses)[1]
    assert printed.splitlines()[0] == first_line and "post_stop_tail" not in printed


def test_a_trace_that_stops_early_is_not_said_to_have_no_close(tmp_path):
    log, _ = traced("r r", max_tokens=99).without(kind="end").write(tmp_path)
    assert markertrace("analyze", "--logs", log)[1].startswith("The trace shows no close, as far as it goes.\n")


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    subprocess.run([sys.executable, "-m", "markertrace", *arguments], stdout=theirs, env=environment, check=True)
    printed = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    return printed


def test_colour_is_for_terminals_only():
    assert b"\x1b[1;33mforced\x1b[0m" in on_a_terminal("analyze", DEMO)
    assert b"\x1b" not in on_a_terminal("analyze", DEMO, NO_COLOR="1")
    assert b"\x1b" not in on_a_terminal("budget", DEMO, "--json")
    assert "\x1b" not in markertrace("analyze", DEMO)[1]
