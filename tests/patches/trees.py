"""Copies of released vLLM files to patch, and the command line to patch them with."""

import difflib
import os
import shutil
import subprocess
import sys

import pytest

from markertrace.runtime_patches.builds.releases import BUDGET, RUNNER, SUPPORTED, WATCHED_FILES
from scripts.wheels import unpacked

#: Each wheel is a download of some 300 MB, so `make test` takes only these.
USUAL_RELEASES = ("0.24.0", "0.28.0", "0.30.0", "0.32.0", "0.33.0", "0.35.0")
EVERY_RELEASE = [pytest.param(each, marks=() if each in USUAL_RELEASES else pytest.mark.slow) for each in SUPPORTED]


def markertrace(*arguments, env=None, cwd=None, exit=0):
    """Runs the real command, checks its exit code, and gives what it printed."""
    command = [sys.executable, "-m", "markertrace", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}))
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == exit, done.stdout + done.stderr
    return done.stdout if "--json" in arguments else done.stdout + done.stderr


def small_copy(version, folder, *groups):
    """Only the files that patches, the workers' hooks and these groups of hooks concern."""
    grouped = {file for group in groups for file in group.files}
    for name in (*WATCHED_FILES, *grouped, "vllm/__init__.py", "vllm/_version.py"):
        if (unpacked(version) / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(unpacked(version) / name, folder / name)
    return folder


def whole_copy(source, folder):
    """Links, which is safe because patches replace files by rename, and so does `edit`."""
    for name in ("vllm", *(path.name for path in source.glob("vllm-*.dist-info"))):
        shutil.copytree(source / name, folder / name, copy_function=_link)
    return folder


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.unlink()
    path.write_text(text.replace(old, new, 1))


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


def diff_of(folder, name, old, new):
    text = (folder / name).read_text()
    assert old in text
    changed = text.replace(old, new, 1)
    return "".join(difflib.unified_diff(text.splitlines(True), changed.splitlines(True), f"a/{name}", f"b/{name}"))


def change_the_kernel(folder):
    """Another body under the same signature, which still forces the close."""
    edit(folder / BUDGET, "1.0e9", "2.0e9")


def make_fork(folder):
    """Turns 0.30.0 into a fork: another version string, and a commit step that stops at an end-of-sequence token."""
    edit(folder / "vllm/_version.py", "'0.30.0'", "'0.1.dev21830'")
    for info in folder.glob("vllm-0.30.0.dist-info"):
        edit(info / "METADATA", "Version: 0.30.0", "Version: 0.1.dev21830")
        info.rename(folder / "vllm-0.1.dev21830.dist-info")
    edit(
        folder / RUNNER,
        "        # Update the number of computed tokens.\n",
        """\
        end = self.model_config.hf_text_config.eos_token_id
        ends = torch.isin(sampled_tokens, sampled_tokens.new_tensor(end))
        kept = ((ends.cumsum(1) - ends.long()) == 0).sum(1).to(num_sampled.dtype)
        cut = (num_sampled - kept).clamp(min=0)
        num_sampled -= cut
        num_rejected += cut
""",
    )
    return folder
