"""`markertrace image build | attest`."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import Annotated

import typer

from markertrace.cli.help import Command, new_group
from markertrace.errors import MarkertraceError, Refused
from markertrace.files import require_new, write_new
from markertrace.runtime_patches.builds.files import sha256
from markertrace.runtime_patches.image import build_record, references
from markertrace.runtime_patches.image.attest import attest, attest_from_base, labelled_base, labelled_patches
from markertrace.runtime_patches.image.build import build, write_context
from markertrace.runtime_patches.image.build_record import Attestation, BuildReceipt, BuildRefusal, ImageFault
from markertrace.runtime_patches.image.opening import open_image
from markertrace.runtime_patches.image.recipe import Recipe
from markertrace.runtime_patches.image.registry import Registry
from markertrace.runtime_patches.patches.catalog import select
from markertrace.terminal import coloured
from markertrace.text import printable

_DESCRIPTION = """Layer patches onto a pinned image, and attest the result.

    Example:
      markertrace image attest REPO:traced --receipt build.json
"""
_BASE_HELP = "REPO@sha256:..., a local image id, or a `docker save` archive."

Patches = Annotated[
    list[str] | None, typer.Option("--patch", metavar="NAME...", help="Shipped patches, or manifests of your own.")
]
MorePatches = Annotated[list[str] | None, typer.Argument(hidden=True, metavar="NAME")]
Platforms = Annotated[
    list[str] | None, typer.Option("--platform", metavar="OS/ARCH", help="Only this platform of an index.")
]
Root = Annotated[
    str | None, typer.Option(metavar="DIR", help="The folder in the base that holds vllm/, if there are several.")
]
Accept = Annotated[bool, typer.Option("--accept", help="Pin hooked functions that differ from every listed release.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Allow a registry without TLS.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the receipt.")]


def register(app: typer.Typer) -> None:
    group = new_group(_DESCRIPTION)
    group.command("build", cls=Command)(build_command)
    group.command("attest", cls=Command)(attest_command)
    app.add_typer(group, name="image")


def _pinned(base: str) -> str:
    """Refuse a tag before any other flag is checked."""
    references.parse_base(base)
    return base


def build_command(
    base: Annotated[str, typer.Option(metavar="IMAGE", help=_BASE_HELP, is_eager=True, callback=_pinned)],
    patch: Patches = None,
    more: MorePatches = None,
    to: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The result: REPO:TAG, or FILE.tar for an archive.")
    ] = None,
    context: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Instead, write a Containerfile and its context here.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The receipt. Default: markertrace-build-HASH.json.")
    ] = None,
    platform: Platforms = None,
    vllm_root: Root = None,
    accept: Accept = False,
    insecure: Insecure = False,
    as_json: AsJson = False,
) -> None:
    """Add one reproducible layer of patches to a pinned base.

    Example:
      markertrace image build --base REPO@sha256:... --patch marker-trace --to REPO:traced
    """
    recipe = _recipe(patch, more, platform, vllm_root, accept)
    destination = _destination(to, context, output)
    try:
        if context is None:
            receipt = build(references.parse_base(base), recipe, destination, Registry(insecure=insecure))
        else:
            receipt = write_context(references.parse_base(base), recipe, context, Registry(insecure=insecure))
    except Refused as error:
        _emit(build_record.encode(BuildRefusal("refused", [ImageFault("refused", str(error))])), output, as_json)
        raise
    content = build_record.encode(receipt)
    # The default name is the content's own hash, so a file of that name is this receipt.
    path = output or Path(f"markertrace-build-{sha256(content)[:12]}.json")
    is_written = path.is_file() and path.read_bytes() == content
    _emit(content, None if is_written else path, as_json)
    if not as_json:
        made = ("image", receipt.image.name) if receipt.image else ("context", f"{context}/Containerfile")
        paths = {posixpath.join(each.vllm_root, file) for each in receipt.platforms for file in each.changes}
        changed = [("changed", file) for file in sorted(paths)]
        _show([made, *_rows(receipt), *changed, ("revision", receipt.revision), ("receipt", str(path))])


def attest_command(
    image: Annotated[str, typer.Argument(help="A registry's image, a local image id, or a `docker save` archive.")],
    more: MorePatches = None,
    receipt: Annotated[Path | None, typer.Option(metavar="FILE", help="The receipt that `image build` wrote.")] = None,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help=f"{_BASE_HELP} Default: the label's.")] = None,
    patch: Patches = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the attestation here.")] = None,
    platform: Platforms = None,
    vllm_root: Root = None,
    accept: Accept = False,
    insecure: Insecure = False,
    as_json: AsJson = False,
) -> None:
    """Show that an image is its base plus exactly the layer of patches.

    Without a receipt, the layer is composed again.

    Example:
      markertrace image attest REPO:traced --receipt build.json --output attestation.json
    """
    has_recipe_flags = base or patch or platform or vllm_root or accept
    has_stray_names = more and not patch
    if (receipt and has_recipe_flags) or has_stray_names:
        raise MarkertraceError("Name one image, and give either --receipt FILE, or --base and --patch.")
    if output:
        require_new(output)
    registry = Registry(insecure=insecure)
    if receipt:
        expected, receipt_sha256 = build_record.read_build_receipt(receipt)
        with open_image(references.parse(image), registry) as source:
            result = attest(source, expected, receipt_sha256)
    else:
        pinned = references.parse_base(base) if base else None
        with open_image(references.parse(image), registry) as source:
            names = [*patch, *(more or ())] if patch else labelled_patches(source)
            recipe = Recipe(select(names), platform or (), vllm_root, accept)
            with open_image(pinned or references.parse_base(labelled_base(source)), registry) as original:
                result = attest_from_base(source, original, recipe)
    _emit(build_record.encode(result), output, as_json)
    if not as_json:
        faults = [(fault.code, fault.message) for fault in result.reasons]
        _show([(result.status, result.image.name), *_rows(result), *faults])
    raise typer.Exit(0 if result.status == "passed" else 1)


def _recipe(
    patch: list[str] | None, more: list[str] | None, platforms: list[str] | None, root: str | None, accept: bool
) -> Recipe:
    if not patch:
        raise MarkertraceError("No patch was named. Pass --patch NAME; `markertrace patch list` shows the names.")
    return Recipe(select([*patch, *(more or ())]), platforms or (), root, accept)


def _destination(to: str | None, context: Path | None, output: Path | None) -> references.Remote | Path:
    if (to is None) == (context is None):
        raise MarkertraceError("Name one result: --to REPO:TAG, --to FILE.tar, or --context DIR for `docker build`.")
    destination = context or references.parse_destination(str(to))
    paths = [path for path in (destination, output) if isinstance(path, Path)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise MarkertraceError(f"The result and the receipt are both {output}. Choose another --output.")
    for path in paths:
        require_new(path)
    return destination


def _emit(content: bytes, path: Path | None, as_json: bool) -> None:
    if path:
        write_new(path, content)
    if as_json:
        print(content.decode(), end="")


def _rows(result: BuildReceipt | Attestation) -> list[tuple[str, str]]:
    if isinstance(result, Attestation):
        platforms = result.platforms
    else:
        platforms = [
            f"{each.platform}, unlisted build" if each.unlisted else each.platform for each in result.platforms
        ]
    patches = [("patch", f"{outcome.name}: {outcome.status}") for outcome in result.patches]
    return [("base", result.base.name), *(("platform", platform) for platform in platforms), *patches]


def _show(rows: list[tuple[str, str]]) -> None:
    width = max(len(heading) for heading, _ in rows)
    for heading, text in rows:
        print(coloured(printable(f"{heading:<{width}}  {text}")))
