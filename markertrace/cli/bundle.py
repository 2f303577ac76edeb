"""`markertrace bundle verify | replay | publish | add`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from markertrace.bundles import layout, manifest, replay, seal
from markertrace.bundles.stored_entry import DECODE_ERRORS
from markertrace.bundles.verify import verify
from markertrace.cli.help import Command, new_group
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import sha256_of
from markertrace.terminal import coloured
from markertrace.text import printable, shorten

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle.", show_default=False)]


class AddedRole(StrEnum):
    """The roles that `bundle add` offers."""

    review = layout.Role.REVIEW.value
    receipt = layout.Role.RECEIPT.value


_FOLDERS = {AddedRole.review: layout.REVIEWS, AddedRole.receipt: layout.RECEIPTS}


def verify_command(folder: Folder) -> None:
    """Check that no file was changed, removed or added since sealing.

    Example:
      markertrace bundle verify examples/demo
    """
    bundle = verify(folder)
    print(printable(f"{folder}: {len(bundle.files)} files, as sealed. Labels: {', '.join(bundle.labels) or 'none'}."))
    print(f"{layout.SUMS} has the SHA-256 {sha256_of(folder / layout.SUMS)}.")
    if bundle.unfinished:
        print(f"An addition was cut short, so these are not sealed: {', '.join(bundle.unfinished)}.")
        print("Do not rely on them. The next `bundle add` removes them.")


def replay_command(folder: Folder) -> None:
    """Analyze the evidence again, and check that it gives the sealed verdicts.

    It exits 0 if it does, even where those are unknown.

    Example:
      markertrace bundle replay examples/demo
    """
    replays = replay.replay(verify(folder))
    if not replays:
        raise Refused(f"{folder} has no analysis to repeat: its run got no traced reply. Its README says why.")
    mismatches = []
    for each in replays:
        if each.matches:
            other = " Another version of the analyzer sealed them." if each.by_another_analyzer else ""
            sealed = f"{each.analysis.receipt} ({each.analysis.rules})"
            print(printable(f"It replays to the same verdicts as {sealed}.{other}"))
            print(coloured("\n".join(f"  {printable(line)}" for line in each.repeated.outline())))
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
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FILE")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the copy goes. Default: DIR-public.")] = None,
    redact: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Label this too. May be repeated.")] = None,
    withhold: Annotated[list[str] | None, typer.Option(metavar="FILE...", help="Leave these files out.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="START", help="A word that begins so is no secret. May be repeated.")
    ] = None,
    drop_prompts: Annotated[
        bool, typer.Option("--drop-prompts", help="Leave out the prompts' text and token ids. The copy still replays.")
    ] = False,
) -> None:
    """Write a public copy, with labels in place of private values.

    Anything that looks like a secret stops it, with the file and the line.

    Example:
      markertrace bundle publish hunt --redact "Project Bluebell" --drop-prompts
    """
    from markertrace.publishing.publish import publish  # it needs Linux or macOS, and the other commands do not

    if more and not withhold:
        raise MarkertraceError(f"`{more[0]}` follows no flag. Give one bundle, and repeat --redact for each text.")
    bundle = verify(folder)
    if out is None:
        named_folder = folder.resolve() if folder.name in ("", "..") else folder
        out = Path(f"{named_folder}-public")
    withheld = [_name_in(folder, file) for file in (*(withhold or ()), *(more or ()))]
    ledger, warnings = publish(
        bundle, out, secrets=redact or (), withhold=withheld, allowed=allow or (), drop_prompts=drop_prompts
    )
    replayed = "It replays to the same verdicts." if bundle.analyses else "It has no analysis to replay."
    print(printable(f"Wrote {out}. {replayed}"))
    for published in ledger.files:
        if published.sha256 is None:
            print(f"  {published.path} is {published.changes[0]}")
    for line in warnings:
        print(printable(line))
    print(f"{ledger.warning}\nRead the copy before you share it: a name in free text needs --redact.")


def _name_in(folder: Path, file: str) -> str:
    """A file of the bundle may be given by its name there, or by its path from here."""
    path = Path(file).resolve()
    is_inside = path.is_file() and path.is_relative_to(folder.resolve())
    return path.relative_to(folder.resolve()).as_posix() if is_inside else Path(file).as_posix()


def add_command(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A review, or a receipt.")],
    role: Annotated[AddedRole, typer.Option(metavar="review|receipt", help="Default: review.")] = AddedRole.review,
) -> None:
    """Attach a review, or a later receipt. It stands beside what is there.

    Example:
      markertrace bundle add hunt-public review.md
    """
    bundle = verify(folder)
    is_public = layout.Label.PUBLIC in bundle.labels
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
    if is_public:
        from markertrace.publishing.publish import require_no_secret

        require_no_secret(bundle, file, role, content)
    name = seal.add(folder, f"{_FOLDERS[role]}/{seal.plain_name(file.name)}", role, content)
    print(printable(f"Added {name} to {folder}."))
    if is_public:
        print("This is a public copy, and the file went in as it is: no host, path or id in it was labelled.")


def register(app: typer.Typer) -> None:
    group = new_group(
        "Check, replay, publish or add to a bundle.\n\nExample:\n  markertrace bundle replay examples/demo"
    )
    group.command("verify", cls=Command)(verify_command)
    group.command("replay", cls=Command)(replay_command)
    group.command("publish", cls=Command)(publish_command)
    group.command("add", cls=Command)(add_command)
    app.add_typer(group, name="bundle")
