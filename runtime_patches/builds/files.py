"""Reads the files of a vLLM build, wherever they are kept."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path

from markertrace.errors import MarkertraceError

#: Reads one file of a build, by a path such as "vllm/config/model.py". It gives None where there is no such file.
Reader = Callable[[str], bytes | None]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_of(read: Reader, path: str) -> str | None:
    content = read(path)
    return None if content is None else sha256(content)


def is_inside(path: object) -> bool:
    """Whether `path` is relative, plain and cannot leave the folder that it is joined to."""
    return (
        isinstance(path, str)
        and path.isprintable()
        and "\\" not in path
        and all(part not in ("", ".", "..") for part in path.split("/"))
    )


def folder_reader(site_packages: Path) -> Reader:
    if not (site_packages / "vllm" / "__init__.py").is_file():
        raise MarkertraceError(f"{site_packages} has no vllm/__init__.py. Name the folder that holds vllm/.")

    def read(path: str) -> bytes | None:
        try:
            return (site_packages / path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    return read


def installed_folder() -> Path:
    """The folder that holds the `vllm/` which this process imports."""
    return Path(str(importlib.import_module("vllm").__file__)).parent.parent


def installed_reader() -> Reader:
    return folder_reader(installed_folder())
