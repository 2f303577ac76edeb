"""Finds vLLM in what a user points at: a wheel, a source tree, a site-packages folder or an environment."""

from __future__ import annotations

import importlib.util
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from markertrace.errors import MarkertraceError
from markertrace.files import MAX_SMALL_FILE_BYTES
from markertrace.runtime_patches.builds.files import Reader, folder_reader

VERSION_FILE = "vllm/_version.py"


@dataclass(frozen=True)
class Target:
    """A build of vLLM that a user named."""

    location: str
    read: Reader
    #: None where the files cannot be written to: in a wheel or an image.
    folder: Path | None = None

    @property
    def version(self) -> str:
        return version_of(self.read)


def version_of(read: Reader) -> str:
    """What a build calls itself. For display only."""
    found = re.search(rb"""__version__ = .*?['"]([\w.+!-]{1,80})['"]""", read(VERSION_FILE) or b"")
    return found[1].decode() if found else "unversioned"


def open_target(path: Path | None) -> Target:
    """With no path, the vLLM that this Python would import."""
    if path is None:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise MarkertraceError("vLLM is not installed in this Python. Name a wheel, a source tree or an install.")
        path = Path(spec.origin).parent.parent
    if path.is_file():
        return _wheel(path)
    folder = site_packages(path)
    return Target(str(folder), folder_reader(folder), folder)


def site_packages(path: Path) -> Path:
    """The folder that holds `vllm/`, given that folder, the package itself or an environment's root."""
    if not path.is_dir():
        raise MarkertraceError(f"There is no folder {path}. Name the folder that holds vllm/.")
    if path.resolve().name == "vllm" and (path / "__init__.py").is_file():
        return path.resolve().parent
    inside = {found.parent.parent.resolve() for found in path.glob("lib*/python3*/*-packages/vllm/__init__.py")}
    if len(inside) > 1:
        raise MarkertraceError(f"{path} holds more than one vLLM. Name one of {', '.join(sorted(map(str, inside)))}.")
    return inside.pop() if inside else path


def _wheel(path: Path) -> Target:
    def read(name: str) -> bytes | None:
        try:
            if wheel.getinfo(name).file_size > MAX_SMALL_FILE_BYTES:
                raise MarkertraceError(
                    f"{name} in {path} is over {MAX_SMALL_FILE_BYTES >> 20} MiB. Check that it is vLLM's wheel."
                )
            return wheel.read(name)
        except KeyError:
            return None
        except (zipfile.BadZipFile, zlib.error):
            raise MarkertraceError(f"{name} is damaged in {path}. Download the wheel again.") from None

    try:
        wheel = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise MarkertraceError(f"{path} is not a wheel. Give a .whl, or unpack it and name the folder.") from None
    if read("vllm/__init__.py") is None:
        raise MarkertraceError(f"{path} has no vllm/__init__.py. Give vLLM's wheel.")
    return Target(str(path), read)
