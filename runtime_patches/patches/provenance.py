"""What is really running: versions, patches, and the hashes of the files that this process imported."""

from __future__ import annotations

import hashlib
import importlib
import sys
from pathlib import Path

import markertrace
from markertrace import source
from markertrace.errors import Refused
from markertrace.format.header import Build
from markertrace.runtime_patches.builds.files import installed_folder
from markertrace.runtime_patches.patches.identify import identify


def describe_build(site_packages: Path, vllm_version: str, runner: str | None = None) -> Build:
    """Raises Refused for a vLLM that cannot be traced exactly on that runner, or else on its main one."""
    identified = identify(site_packages, runner)
    sources = {name: _imported_hash(site_packages, name) for name in identified.files}
    sources["markertrace"] = source.hash_of_files(source.image_files())
    return Build(
        markertrace=markertrace.__version__,
        vllm=vllm_version,
        torch=str(importlib.import_module("torch").__version__),
        triton=importlib.import_module("triton").__version__,
        releases=identified.releases,
        unlisted=identified.unlisted,
        overlay=identified.overlay,
        base=identified.base,
        patches=identified.patches,
        sources=sources,
    )


def describe_installed_build(runner: str | None = None) -> Build:
    return describe_build(installed_folder(), importlib.import_module("vllm").__version__, runner)


def _imported_hash(site_packages: Path, name: str) -> str:
    path = site_packages / name
    module = sys.modules.get(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    origin = vars(module).get("__file__") if module else None
    if origin and not path.samefile(origin):
        raise Refused(f"{name} was imported from {origin}, and not from the vLLM in {site_packages}. Keep one copy.")
    return hashlib.sha256(path.read_bytes()).hexdigest()
