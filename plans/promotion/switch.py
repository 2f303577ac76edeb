"""The switch file: what is to be promoted, and the site's own commands that do it and undo it."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from markertrace.errors import MarkertraceError
from markertrace.plans.api.client import base_url
from markertrace.plans.qualification.settings import PreflightCheck, QualityCheck
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.plan import Seconds, Text
from markertrace.plans.spec.site import Argv, Steps, argvs

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_MOVING_REVISIONS = ("main", "master", "latest", "head")
_ADVICE = dict.fromkeys(("api_key", "key"), "The router's key goes in MARKERTRACE_API_KEY")


class Switch(Struct, frozen=True, kw_only=True):
    schema: Literal["markertrace-switch/1"] = "markertrace-switch/1"
    image: Text
    revision: Text
    router: str
    #: The name that clients ask the router for. By default, the one that was qualified.
    model: Text | None = None
    switch: Steps
    #: Optional here so that its absence is a refusal with a reason, beside the others.
    rollback: Steps | None = None
    #: Prints the image digest and the model revision of the server that the router now sends to.
    identity: Argv
    #: For an untraced candidate, whose bundle cannot show that no file was patched in place.
    vouch_no_overlay: bool = False
    #: The checks that the plan skipped, and that the image may serve without.
    accept_skipped: list[Literal[PreflightCheck, QualityCheck]] = []
    command_s: Seconds = 600
    ready_s: Seconds = 900
    request_s: Seconds = 300

    def __post_init__(self) -> None:
        try:
            base_url(self.router)
        except MarkertraceError as error:
            raise ValueError(f"router: {error}") from None
        if not DIGEST.fullmatch(self.digest):
            raise ValueError("image: a tag can move. Give the digest, as sha256:... or NAME@sha256:...")
        if self.revision.lower() in _MOVING_REVISIONS:
            raise ValueError(f"revision: `{self.revision}` can move. Give the commit that it stood for")
        if any(len({type(word) for word in steps}) > 1 for steps in (self.switch, self.rollback or [])):
            raise ValueError("switch and rollback are each one argument list, or a list of them. Do not mix the two")

    @property
    def digest(self) -> str:
        return self.image.rpartition("@")[2]

    @property
    def forward(self) -> list[list[str]]:
        return argvs(self.switch)

    @property
    def back(self) -> list[list[str]]:
        return argvs(self.rollback) if self.rollback else []


@dataclass(frozen=True)
class SwitchFile:
    switch: Switch
    path: Path
    content: bytes

    def require_programs(self, **commands: list[list[str]]) -> None:
        """A misspelt rollback must not first be noticed when it is needed."""
        for key, listed in commands.items():
            for program, *_ in listed:
                if "\0" in program or not shutil.which(self.path.parent / program if "/" in program else program):
                    advice = (
                        "No shell is used: give each argument as its own string." if " " in program else "Check PATH."
                    )
                    raise MarkertraceError(f"{self.path}: {key}: there is no program {program!r}. {advice}")


def load_switch(path: Path) -> SwitchFile:
    if not path.exists():
        raise MarkertraceError(
            f"There is no switch file {path}. It declares the image, the revision, the router, and your switch and "
            "rollback commands. Write one as in docs/promotion.md, and give it with --switch."
        )
    content = tomlfiles.read_bytes(path)
    return SwitchFile(tomlfiles.parse(content, Switch, path, _ADVICE), path.absolute(), content)
