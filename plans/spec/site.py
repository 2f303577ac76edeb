"""Where a plan runs: all that is given at run time, and is no part of the plan."""

from __future__ import annotations

import getpass
import os
import shlex
import shutil
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
import msgspec
from msgspec.structs import replace

from markertrace.errors import MarkertraceError
from markertrace.plans.api.client import base_url
from markertrace.plans.api.keys import Redactor
from markertrace.plans.spec.swap import SwapFile

_SHELL_OPERATORS = {"|", "||", "&&", ";", ">", "2>&1"}


class Site(msgspec.Struct, frozen=True, tag_field="schema", tag="markertrace-site/1"):
    """site.json. It lets a killed run be finished, and tells `bundle publish` what to hide."""

    endpoint: str
    model: str | None = None
    logs: list[str] = []
    logs_command: list[str] = []
    image_command: list[str] = []
    #: Where its commands run.
    folder: str = "."
    swap: str | None = None
    #: See `origin_of`.
    origin: str = ""
    #: The hosts, paths and users that a public copy must not name.
    private: dict[str, list[str]] = {}

    @property
    def has_log(self) -> bool:
        return bool(self.logs or self.logs_command)


def site_from_swap(file: SwapFile) -> Site:
    candidate = file.swap.candidate
    return Site(
        endpoint=candidate.endpoint,
        model=candidate.model,
        logs=[str(file.folder / candidate.logs)] if candidate.logs else [],
        logs_command=candidate.logs_command or [],
        image_command=candidate.image or [],
        folder=str(file.folder),
        swap=str(file.path),
    )


def site_from_flags(
    endpoint: str, model: str | None, logs: Sequence[Path], logs_command: str | None, image_command: str | None
) -> Site:
    for path in logs:
        if not (path.is_file() or path.is_dir()):
            advice = "For a pipe or a container, use --logs-command."
            raise MarkertraceError(f"{path} is not a log file or folder. {advice}")
    return Site(
        logs_command=_split_command("--logs-command", logs_command),
        image_command=_split_command("--image-command", image_command),
        endpoint=base_url(endpoint),
        model=model,
        logs=[str(path.absolute()) for path in logs],
        folder=os.getcwd(),
    )


def _split_command(flag: str, text: str | None) -> list[str]:
    """A flag gives a command as a shell would quote it, or as a JSON list."""
    if text is None:
        return []
    is_json = text.lstrip().startswith("[")
    try:
        argv = msgspec.json.decode(text, type=list[str]) if is_json else shlex.split(text)
    except (ValueError, msgspec.MsgspecError) as error:
        raise MarkertraceError(f"{flag} cannot be split into arguments: {error}. Check its quotes.") from None
    program = argv[0] if argv else ""
    if not shutil.which(program):
        raise MarkertraceError(f"{flag}: there is no program {program!r}. Check its name and PATH.")
    if operators := _SHELL_OPERATORS.intersection(argv):
        raise MarkertraceError(f"{flag} runs without a shell, so {min(operators)} means nothing. Put it in a script.")
    return argv


def origin_of(bundle: Path) -> str:
    """A mark that fits only this very folder on this machine, and no copy of it."""
    stat = bundle.stat()
    return f"{socket.gethostname()}:{stat.st_uid}:{stat.st_ino}:{bundle.resolve()}"


def site_for_bundle(site: Site, bundle: Path, swap: SwapFile | None, key: str | None) -> Site:
    """The site as it is stored: without the key, and with its origin and private values."""
    redacted = _map_arguments(site, Redactor(key).in_command_text)
    return replace(redacted, origin=origin_of(bundle), private=_private_values(site, bundle, swap))


def site_with_key(stored: Site, key: str | None) -> Site:
    """A stored site whose commands can be run again."""
    return _map_arguments(stored, Redactor(key).put_back)


def _map_arguments(site: Site, change: Callable[[str], str]) -> Site:
    return replace(
        site,
        logs_command=[change(argument) for argument in site.logs_command],
        image_command=[change(argument) for argument in site.image_command],
    )


def _private_values(site: Site, bundle: Path, swap: SwapFile | None) -> dict[str, list[str]]:
    endpoints = [site.endpoint]
    if swap:
        endpoints.append(swap.swap.incumbent.endpoint)
    hosts = {httpx.URL(base_url(endpoint)).host for endpoint in endpoints}
    hosts.add(socket.gethostname())
    paths = {str(bundle.absolute()), os.getcwd(), os.path.expanduser("~"), site.folder, *site.logs}
    return {
        "host": sorted(hosts),
        "path": sorted(path for path in paths if path.count("/") > 1),  # one such as /tmp gives nothing away
        "user": [_user_name()],
    }


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
