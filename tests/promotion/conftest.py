import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from markertrace.bundles.verify import verify
from tests.plans.rig import markertrace
from tests.promotion.rig import FEW, KEY, fingerprint_at, nginx, write_switch
from tests.qualify.rig import SAYS_WHAT_SERVES, SMALL, plan_like, run
from tests.qualify.scripted import Scripted


@dataclass
class Site:
    folder: Path
    url: str
    old: Scripted
    new: Scripted

    def qualify(self, plan="qualify", changes=FEW, flags=SAYS_WHAT_SERVES):
        shutil.rmtree("bundle")
        run(plan_like(plan, self.folder, SMALL | changes), self.new.url, self.folder, *flags).folder.rename("bundle")

    def switch(self, **changes):
        write_switch(self.folder, self.url, **changes)

    def promote(self, **changes):
        self.switch(**changes)
        return markertrace("promote", "bundle", "--confirm")

    @property
    def serving(self):
        return fingerprint_at(self.url)

    @property
    def records(self):
        bundle = verify(self.folder / "bundle")
        return [json.loads(bundle.read(name)) for name in bundle.with_role("promotion")]

    @property
    def states(self):
        return [record["state"] for record in self.records]

    @property
    def untouched(self):
        return Path("live.conf").read_text() == Path("old.conf").read_text() and not self.records


@pytest.fixture(scope="session")
def qualified(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qualified")
    with Scripted(fingerprint="new") as server:
        result = run(plan_like("qualify", folder, SMALL | FEW), server.url, folder, *SAYS_WHAT_SERVES)
    assert result.code == 0, result.printed
    return result.folder


@pytest.fixture
def key():
    """The router's. A test sets another by having a parameter of this name."""
    return KEY


@pytest.fixture
def site(qualified, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARKERTRACE_API_KEY", key)
    monkeypatch.setattr("markertrace.plans.promotion.promote.SETTLE_S", 0.4)
    shutil.copytree(qualified, "bundle")
    with contextlib.ExitStack() as stack:
        old, new = (stack.enter_context(Scripted(fingerprint=name)) for name in ("old", "new"))
        yield Site(tmp_path, stack.enter_context(nginx(tmp_path, old.url, new.url, key)), old, new)
