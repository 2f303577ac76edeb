"""`markertrace patch list | check | apply | pin`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

from markertrace.cli.help import Command, new_group
from markertrace.cli.image import Accept, Insecure, Root
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json, require_new, write_new
from markertrace.runtime_patches.builds.ledger import read_ledger
from markertrace.runtime_patches.image import references
from markertrace.runtime_patches.image.opening import open_image
from markertrace.runtime_patches.image.registry import Registry
from markertrace.runtime_patches.image.scan import find_vllm
from markertrace.runtime_patches.patches import diffs, overlay, pinning, targets
from markertrace.runtime_patches.patches.catalog import Patch, catalog, does_less, select
from markertrace.runtime_patches.patches.check import BuildCheck, RunnerCheck, check
from markertrace.runtime_patches.patches.compose import compose
from markertrace.runtime_patches.patches.manifests import SourcePatch
from markertrace.runtime_patches.patches.targets import Target
from markertrace.text import printable

_NAME_WIDTH = 14
_BUILD = "A wheel, a source tree, a site-packages folder, an environment or a pinned image."

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Folder = Annotated[Path, typer.Option(metavar="DIR", help="The folder that holds vllm/.")]


def register(app: typer.Typer) -> None:
    group = new_group("Check a vLLM build, and patch it by file hash.\n\nExample:\n  markertrace patch check")
    group.command("list", cls=Command)(list_command)
    group.command("check", cls=Command)(check_command)
    group.command("apply", cls=Command)(apply_command)
    group.command("pin", cls=Command)(pin_command)
    app.add_typer(group, name="patch")


def list_command(as_json: AsJson = False) -> None:
    """List the shipped patches, in the order that they compose.

    Example:
      markertrace patch list
    """
    patches = catalog().values()
    if as_json:
        _print_json({"schema": "markertrace-patch-list/1", "patches": [_listed(patch) for patch in patches]})
        return
    indent = " " * _NAME_WIDTH
    for patch in patches:
        print(f"{patch.name:<{_NAME_WIDTH}}{patch.summary}")
        print(f"{indent}for {', '.join(patch.releases)}")
        print(f"{indent}{patch.digest}")


def _listed(patch: Patch) -> dict[str, object]:
    manifest = dataclasses.asdict(patch) if isinstance(patch, SourcePatch) else {}
    return {"name": patch.name, "digest": patch.digest, "releases": patch.releases, "summary": patch.summary} | manifest


def check_command(
    build: Annotated[str | None, typer.Argument(help=f"{_BUILD} Default: this Python's vLLM.")] = None,
    site_packages: Annotated[str | None, typer.Option(metavar="DIR", help="The same as BUILD.")] = None,
    vllm_root: Root = None,
    insecure: Insecure = False,
    accept: Accept = False,
    as_json: AsJson = False,
) -> None:
    """Say whether a vLLM can be traced. Needs no GPU and no torch.

    Example:
      markertrace patch check
    """
    if build and site_packages:
        raise MarkertraceError("Two builds were named. Give BUILD or --site-packages, not both.")
    [target] = _open(build or site_packages, Registry(insecure=insecure), vllm_root, max_platforms=1)
    if accept:
        if target.folder is None:
            raise MarkertraceError(
                f"--accept writes into the build, and {target.location} cannot be written to. "
                "Check it without --accept. If it needs that, install it first, or pass --accept to "
                "`markertrace image build`."
            )
        overlay.apply(target.folder, (), accept=True)
    result = check(target)
    if as_json:
        _print_json(dataclasses.asdict(result))
    else:
        print("\n".join(map(printable, _describe(result))))
    raise typer.Exit(0 if result.build else 1)


def apply_command(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Shipped patches, or manifests of your own.")],
    site_packages: Folder,
    accept: Accept = False,
    as_json: AsJson = False,
) -> None:
    """Patch an installed vLLM in place, all or nothing.

    Example:
      markertrace patch apply eos-override --site-packages .venv
    """
    outcomes = overlay.apply(targets.site_packages(site_packages), select(names), accept=accept)
    if as_json:
        _print_json({"schema": "markertrace-apply/1", "patches": [dataclasses.asdict(each) for each in outcomes]})
    else:
        for outcome in outcomes:
            is_partial = does_less(outcome.name, outcome.digest)
            note = ", in an earlier version that does less; see docs/reference/patches.md" if is_partial else ""
            print(f"{outcome.name}: {outcome.status}{note}")


def pin_command(
    diff: Annotated[str, typer.Argument(help="A unified diff, or the name of a shipped fix to pin to your build.")],
    against: Annotated[list[str], typer.Option(metavar="BUILD", help=f"{_BUILD} Repeat for each build.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The manifest to write.")],
    name: Annotated[str | None, typer.Option(help="Default: the manifest's file name.")] = None,
    after: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Pin on top of this patch.")] = None,
    vllm_root: Root = None,
    insecure: Insecure = False,
) -> None:
    """Pin a diff of your own to the hashes of the files that it changes.

    Example:
      markertrace patch pin my-fix.diff --against .venv --output my-fix.json
    """
    require_new(output)
    shipped = catalog()
    name = name or output.stem.lower()
    if name in shipped:
        raise MarkertraceError(f"{name} is the name of a shipped patch. Choose another with --name.")
    fix = shipped.get(diff)
    text = "\n".join(fix.diff) if isinstance(fix, SourcePatch) else pinning.read_diff(Path(diff))
    earlier = select(after or ())
    paths = [change.path for change in diffs.parse(text)] + [path for patch in earlier for path in patch.paths]
    registry = Registry(insecure=insecure)
    builds = []
    for build in against:
        for target in _open(build, registry, vllm_root, paths):
            builds.append((target.version, compose(target.read, earlier).read))
    order = max([pinning.OWN_ORDER, *(each.order + 1 for each in earlier)])
    patch = pinning.pin(name, text, order, builds)
    write_new(output, patch.encode())
    releases = ", ".join(dict.fromkeys(patch.releases))
    print(printable(f"{patch.name}: pinned to {releases} in {output}, as {patch.digest}"))


def _open(
    build: str | None,
    registry: Registry,
    root: str | None,
    paths: Collection[str] = (),
    max_platforms: int | None = None,
) -> Iterator[Target]:
    """The builds that an argument names. An image index has one for each of its platforms."""
    if build is None or not references.names_an_image(build):
        yield targets.open_target(Path(build) if build else None)
        return
    with open_image(references.parse_base(build), registry) as source:
        for image in source.images[:max_platforms]:
            vllm = find_vllm(image, paths, root=root)
            if recorded := read_ledger(vllm.read).expected():
                vllm = find_vllm(image, {*paths, *recorded}, root=root)
            yield Target(f"{source.name} ({image.platform})", vllm.read)


def _describe(result: BuildCheck) -> list[str]:
    lines = [f"{result.status}: vLLM {result.version} in {result.location}"]
    for name, runner in result.runners.items():
        lines.append(f"  {name.upper()} model runner: {runner.status}")
        lines += [f"    {line}" for line in _describe_runner(runner, result.reason)]
    build = result.build
    if build and build.patches:
        how = "in place" if build.overlay else "by a layer"
        lines.append(f"  patched {how}: {', '.join(build.patches)}")
    lines += [f"  {name}: {state}" for name, state in result.fixes.items() if state != "applied"]
    if result.reason:
        lines.append(result.reason)
    return lines


def _describe_runner(runner: RunnerCheck, main_reason: str | None) -> Iterator[str]:
    build = runner.build
    if build and build.unlisted:
        yield "unlisted build: it is traced only if the marker gate passes on it"
        yield from (f"accepted: {difference}" for difference in runner.differences)
    elif build:
        yield f"hooked functions: {'a mix of ' if build.mixed else ''}those of {' and '.join(build.releases)}"
    yield from (f"without {feature}: {cause}" for feature, cause in runner.without.items())
    if runner.unchecked:
        yield f"not checked, as the build lacks them: {', '.join(runner.unchecked)}"
    if runner.reason and runner.reason != main_reason:  # that one ends the report
        yield runner.reason


def _print_json(document: object) -> None:
    print(indented_json(document).decode(), end="")
