"""The switch file: what is to be promoted, and the site's own commands that do it and undo it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from markertrace.errors import MarkertraceError
from markertrace.plans.api.client import base_url
from markertrace.plans.qualification.settings import PreflightCheck, QualityCheck
from markertrace.plans.spec import tomlfiles
from markertrace.plans.spec.argv import Argv, Commands, require_programs, require_unmixed
from markertrace.plans.spec.plan import DIGEST, Seconds, Text

_MOVING_REVISIONS = ("main", "master", "latest", "head")
_ADVICE = dict.fromkeys(("api_key", "key"), "The router's key goes in MARKERTRACE_API_KEY")


class Switch(Struct, frozen=True, kw_only=True):
    schema: Literal["markertrace-switch/1"] = "markertrace-switch/1"
    image: Text
    revision: Text
    router: str
    #: The name that clients ask the router for. By default, the one that was qualified.
    model: Text | None = None
    switch: Commands
    #: Optional here so that its absence is a refusal with a reason, beside the others.
    rollback: Commands | None = None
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
        require_unmixed(switch=self.switch, rollback=self.rollback)

    @property
    def digest(self) -> str:
        return self.image.rpartition("@")[2]


@dataclass(frozen=True)
class SwitchFile:
    switch: Switch
    path: Path
    content: bytes

    @property
    def folder(self) -> Path:
        """Its commands run here."""
        return self.path.parent

    def require_programs(self) -> None:
        switch = self.switch
        require_programs(self.path, {"switch": switch.switch, "rollback": switch.rollback, "identity": switch.identity})


def load_switch(path: Path) -> SwitchFile:
    if not path.exists():
        raise MarkertraceError(
            f"There is no switch file {path}. It declares the image, the revision, the router, and your switch and "
            "rollback commands. Write one as in docs/reference/promotion.md, and give it with --switch."
        )
    content = tomlfiles.read_bytes(path)
    return SwitchFile(tomlfiles.parse(content, Switch, path, _ADVICE), path.absolute(), content)
