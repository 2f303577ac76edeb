"""The manual's commands run, its links lead somewhere, and its outputs are today's.

A page's `sh` blocks run in turn, as one script, in a folder that looks like a checkout. A block with a `title` is
saved under that name. A line that ends in `# exits N` must do so. A `text` block after a command is its output.
"""

import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from markertrace.analyzers.analysis import analyze
from markertrace.rehearsal.server import free_port
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"(?ms)^```([^\n]*)\n(.*?)^```\n")
NOT_RUN = "# Not run by the tests: "
PRACTICE = "markertrace demo --serve --out demo\n"
STARTS_VLLM = re.compile(r"demo --serve|--rehearse|--device cpu")
#: The targets are these very tests and the demo, which has its own.
PREAMBLE = f'set -euo pipefail\nmake() {{ command make --dry-run --directory "{ROOT}" "$@" >/dev/null; }}\n'


class Block(NamedTuple):
    kind: str
    text: str
    follows_a_block: bool

    @property
    def is_run(self):
        return self.kind == "sh" and not self.text.startswith(NOT_RUN)


def blocks_of(page):
    text = page.read_text()
    return [Block(*found.groups(), text[: found.start()].endswith("```\n\n")) for found in FENCE.finditer(text)]


def as_a_case(page):
    starts_vllm = any(STARTS_VLLM.search(block.text) for block in blocks_of(page) if block.is_run)
    return pytest.param(page, marks=[pytest.mark.server, pytest.mark.slow] if starts_vllm else [], id=page.stem)


def environment():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def practice_server(tmp_path):
    """Starts it when called, and gives its port."""
    started = []

    def start():
        port = str(free_port())
        command = [*PRACTICE.split(), "--port", port]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, text=True))
        assert started[0].stdout.readline().startswith("Serving")
        return port

    yield start
    for server in started:
        server.send_signal(signal.SIGTERM)
        server.communicate()


@pytest.mark.parametrize("page", [as_a_case(page) for page in PAGES if any(each.is_run for each in blocks_of(page))])
def test_a_pages_commands_run_and_print_what_it_shows(page, tmp_path, practice_server):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "analyzers").symlink_to(ROOT / "analyzers")
    script, shown, port = PREAMBLE, [], "8000"
    for block in blocks_of(page):
        if title := re.search(r'title="(.+)"', block.kind):
            (tmp_path / title[1]).write_text(block.text)
        elif block.text == PRACTICE:
            port = practice_server()
        elif block.is_run:
            script += re.sub(r"(?m)^(.+?) +# exits (\d)$", r"code=0; \1 || code=$?; test $code = \2", block.text)
        elif block.kind == "text" and block.follows_a_block:
            shown += block.text.split()
    script = script.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    printed = iter(done.stdout.split())
    assert [word for word in shown if word not in printed] == [], done.stdout  # in order, and a page may leave some out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_command_stands_outside_a_shell_block(page):
    looks_like_a_command = re.compile(r"(?m)^(?: {4}|\$ )?(?:markertrace [a-z]+ [-A-Za-z./]+ --|\$ )")
    others = [block.text for block in blocks_of(page) if block.kind != "sh"]
    assert not looks_like_a_command.search("\n".join([FENCE.sub("", page.read_text()), *others]))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.+)$", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_python_page_has_every_argument_and_its_example_runs(monkeypatch, capsys):
    page = ROOT / "docs/reference/python.md"
    assert [name for name in inspect.signature(analyze).parameters if f"`{name}`" not in page.read_text()] == []
    monkeypatch.chdir(ROOT)
    exec(blocks_of(page)[0].text)
    assert capsys.readouterr().out.startswith("reconciled")
