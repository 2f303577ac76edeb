"""`markertrace bundle verify | replay | publish | add`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from markertrace.bundles import manifest, replay, seal
from markertrace.bundles.publishing import publish
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.text import printable

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle.", show_default=False)]


class Role(StrEnum):
    review = "review"
    receipt = "receipt"


def verify_command(folder: Folder) -> None:
    """Check that no file was changed, removed or added since sealing."""
    bundle = verify(folder)
    print(printable(f"{folder}: {len(bundle.files)} files, as sealed. Labels: {', '.join(bundle.labels) or 'none'}."))
    print(f"{manifest.SUMS} has the SHA-256 {manifest.sha256_of(folder / manifest.SUMS)}.")


def replay_command(folder: Folder) -> None:
    """Repeat the frozen analysis. Exits 0 if it gives the sealed verdicts, even unknown ones."""
    replays = replay.replay(verify(folder))
    if not replays:
        raise Refused(f"{folder} has no analysis to repeat: its run got no traced reply. Its README says why.")
    for each in replays:
        if not each.matches:
            raise Refused(f"{each.analysis.receipt} was {each.difference}. Try the revision that plan.lock names.")
        other = (
            "" if each.sealed.analyzer_sha256 == each.repeated.analyzer_sha256 else ", from another analyzer version"
        )
        print(printable(f"{each.analysis.receipt} ({each.analysis.rules}): the same verdicts{other}"))
        print("\n".join(f"  {printable(line)}" for line in each.repeated.outline()))


def publish_command(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="Where the copy goes. Default: DIR-public.")] = None,
    redact: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Label this too. May be repeated.")] = None,
) -> None:
    """Write a public copy, with identifiers and secrets as stable labels."""
    bundle = verify(folder)
    out = out or Path(f"{folder.resolve() if folder.name in ('', '..') else folder}-public")
    ledger = publish.publish(bundle, out, redact or ())
    replayed = "It replays to the same verdicts." if bundle.analyses else "It has no analysis to replay."
    print(printable(f"Wrote {out}. {replayed}"))
    for change in ledger.files:
        if change.sha256 is None:
            print(f"  {change.path} is {change.changes[0]}")
    print(f"{publish.TOKEN_WARNING}\nRead the copy before you share it: a bare name in free text needs --redact.")


def add_command(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    role: Annotated[Role, typer.Option(help="What the file is.")] = Role.review,
) -> None:
    """Attach a review, or a later receipt. It stands beside what is there."""
    public = publish.PUBLIC in verify(folder).labels
    if not file.is_file() or file.stat().st_size > manifest.MAX_INDEX_BYTES:
        raise MarkertraceError(f"{file} is not a file of at most {manifest.MAX_INDEX_BYTES >> 20} MiB. Check the path.")
    content = file.read_bytes()
    if role is Role.receipt:
        try:
            replay.verdicts_in(content)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            raise MarkertraceError(
                f"{file} is not a receipt. Give what `markertrace analyze --output` wrote."
            ) from None
    if public and publish.holds_a_secret(content):
        raise Refused(
            f"{folder} is a public copy, and {file} seems to hold a key or a password. "
            "Take it out, or add the file to the original and publish again."
        )
    name = seal.add(folder, f"{role}s/{seal.plain_name(file.name)}", role, content)
    print(printable(f"Added {name} to {folder}."))
    if public:
        print("This is a public copy, and the file went in as it is: no host, path or id in it was labelled.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check, replay, publish or add to a bundle.")
    group.command("verify")(verify_command)
    group.command("replay")(replay_command)
    group.command("publish")(publish_command)
    group.command("add")(add_command)
    app.add_typer(group, name="bundle")
