"""Write the GPU kit into a folder. It needs only Python, and pip to fetch vLLM's wheels."""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import markertrace
from gpu_kit.parts import PARTS
from markertrace import source
from markertrace.errors import MarkertraceError
from markertrace.files import indented_json
from markertrace.runtime_patches.builds.releases import WATCHED_FILES
from markertrace.selftests.sampler_modules import is_taken_from_the_wheel
from scripts.wheels import unpacked

CHECKOUT = Path(__file__).resolve().parent.parent
RELEASES = sorted({part.release for part in PARTS})


def build(target: Path) -> None:
    """`target` may be an earlier kit. Its files are replaced, and any receipts in it are kept."""
    if target.exists() and not (target / "kit.json").is_file():
        raise MarkertraceError(f"{target} exists and is not a kit. Choose a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staged = Path(scratch)
        for name, origin in _files():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin, staged / name)
        (staged / "kit.json").write_bytes(indented_json(_identity()))
        for entry in staged.iterdir():
            if entry.is_dir() and (target / entry.name).exists():
                shutil.rmtree(target / entry.name)
        shutil.copytree(staged, target, dirs_exist_ok=True)
        target.chmod(0o755)  # copytree gave it the mode of a temporary folder


def _files() -> Iterator[tuple[str, Path]]:
    """Each file's name in the kit, and where it comes from."""
    yield "run.py", CHECKOUT / "gpu_kit/run.py"
    yield "README.md", CHECKOUT / "docs/guides/gpu-ci.md"
    yield "LICENSE", CHECKOUT / "LICENSE"
    for folder in ("benchmarks", "gpu_kit"):
        for path in (CHECKOUT / folder).glob("*.py"):
            yield f"{folder}/{path.name}", path
    for name, path in source.image_files().items():
        yield f"markertrace/{name}", path
    for release in RELEASES:
        wheel = unpacked(release)
        for path in _sampler_files(wheel):
            yield f"releases/{release}/{path.relative_to(wheel)}", path


def _sampler_files(wheel: Path) -> Iterator[Path]:
    """What the gates import, what identifies the build, and its licence."""
    for path in (wheel / "vllm").rglob("*.py"):
        if is_taken_from_the_wheel(".".join(path.relative_to(wheel).with_suffix("").parts)):
            yield path
    for name in ("vllm/__init__.py", *WATCHED_FILES):
        if (wheel / name).exists():
            yield wheel / name
    (metadata,) = wheel.glob("*.dist-info")
    yield metadata / "METADATA"
    yield metadata / "licenses/LICENSE"


def _identity() -> dict[str, object]:
    return {
        "markertrace": markertrace.__version__,
        "revision": source.checked_out_revision(),
        "uncommitted": source.uncommitted_files(),
        "vllm": RELEASES,
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpu_kit.build", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        build(folder)
    except subprocess.CalledProcessError:
        print("markertrace: pip could not fetch vLLM's wheels. Build the kit where PyPI is in reach.", file=sys.stderr)
        return 2
    except (MarkertraceError, OSError) as error:
        print(f"markertrace: {error}", file=sys.stderr)
        return 2
    print(f"Copy {folder} to a machine with a GPU, and there run: python3 {folder.name}/run.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
