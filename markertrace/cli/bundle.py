"""`markertrace bundle verify | replay | publish | add`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from markertrace.bundles import layout, manifest, replay, seal
from markertrace.bundles.publishing import publish
from markertrace.bundles.stored_entry import DECODE_ERRORS
from markertrace.bundles.verify import verify
from markertrace.errors import MarkertraceError, Refused
from markertrace.text import printable, shorten

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle.", show_default=False)]


class AddedRole(StrEnum):
    """The roles that `bundle add` offers."""

    review = layout.Role.REVIEW.value
    receipt = layout.Role.RECEIPT.value


_FOLDERS = {AddedRole.review: layout.REVIEWS, AddedRole.receipt: layout.RECEIPTS}


def verify_command(folder: Folder) -> None:
    """Check that no file was changed, removed or added since sealing."""
    bundle = verify(folder)
    print(printable(f"{folder}: {len(bundle.files)} files, as sealed. Labels: {', '.join(bundle.labels) or 'none'}."))
    print(f"{layout.SUMS} has the SHA-256 {manifest.sha256_of(folder / layout.SUMS)}.")


def replay_command(folder: Folder) -> None:
    """Repeat the frozen analysis. Exits 0 if it gives the sealed verdicts, even unknown ones."""
    replays = replay.replay(verify(folder))
    if not replays:
        raise Refused(f"{folder} has no analysis to repeat: its run got no traced reply. Its README says why.")
    mismatches = []
    for each in replays:
        if each.matches:
            other = ", from another analyzer version" if each.by_another_analyzer else ""
            print(printable(f"{each.analysis.receipt} ({each.analysis.rules}): the same verdicts{other}"))
            print("\n".join(f"  {printable(line)}" for line in each.repeated.outline()))
        else:
            mismatches += _explain_mismatch(each)
    if mismatches:
        raise Refused("\n".join(printable(line) for line in mismatches))


def _explain_mismatch(each: replay.Replay) -> list[str]:
    receipt = each.analysis.receipt
    corrections = each.corrections()
    if not corrections:
        return [f"{receipt} was {each.difference}. Try the revision that plan.lock names."]
    lines = [
        f"{receipt} does not replay as sealed, because of a correction. Another analyzer version sealed it, "
        "and gave verdicts that its evidence does not prove. These requests lose theirs:"
    ]
    for request in corrections:
        name = shorten(request.sealed.id or "no id")
        lines.append(f"  #{request.number} ({name}) was sealed as [{replay.outline_of(request.sealed)}].")
        lines += [f"    It is now unknown, as {reason.code}: {reason.message}" for reason in request.new_reasons]
    lines.append("Nothing else in that receipt differs. Do not rely on those verdicts; run the plan again.")
    return lines


def publish_command(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="Where the copy goes. Default: DIR-public.")] = None,
    redact: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Label this too. May be repeated.")] = None,
) -> None:
    """Write a public copy, with identifiers and secrets as stable labels."""
    bundle = verify(folder)
    if out is None:
        named_folder = folder.resolve() if folder.name in ("", "..") else folder
        out = Path(f"{named_folder}-public")
    ledger = publish.publish(bundle, out, redact or ())
    replayed = "It replays to the same verdicts." if bundle.analyses else "It has no analysis to replay."
    print(printable(f"Wrote {out}. {replayed}"))
    for published in ledger.files:
        if published.sha256 is None:
            print(f"  {published.path} is {published.changes[0]}")
    print(f"{publish.TOKEN_WARNING}\nRead the copy before you share it: a bare name in free text needs --redact.")


def add_command(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    role: Annotated[AddedRole, typer.Option(help="What the file is.")] = AddedRole.review,
) -> None:
    """Attach a review, or a later receipt. It stands beside what is there."""
    is_public = layout.Label.PUBLIC in verify(folder).labels
    if not file.is_file() or file.stat().st_size > manifest.MAX_ADDED_BYTES:
        raise MarkertraceError(f"{file} is not a file of at most {manifest.MAX_ADDED_BYTES >> 20} MiB. Check the path.")
    content = file.read_bytes()
    if role is AddedRole.receipt:
        try:
            replay.verdicts_in(content)
        except DECODE_ERRORS:
            raise MarkertraceError(
                f"{file} is not a receipt. Give what `markertrace analyze --output` wrote."
            ) from None
    if is_public and publish.holds_a_secret(content):
        raise Refused(
            f"{folder} is a public copy, and {file} seems to hold a key or a password. "
            "Take it out, or add the file to the original and publish again."
        )
    name = seal.add(folder, f"{_FOLDERS[role]}/{seal.plain_name(file.name)}", role, content)
    print(printable(f"Added {name} to {folder}."))
    if is_public:
        print("This is a public copy, and the file went in as it is: no host, path or id in it was labelled.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check, replay, publish or add to a bundle.")
    group.command("verify")(verify_command)
    group.command("replay")(replay_command)
    group.command("publish")(publish_command)
    group.command("add")(add_command)
    app.add_typer(group, name="bundle")
