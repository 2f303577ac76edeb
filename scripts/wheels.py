"""The released vLLM wheels' Python files, fetched once and shared. Copy them before you modify any."""

import fcntl
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache" / "wheels"
KEPT = (".py", ".pyi", ".json", ".jinja", ".typed")


def unpacked(version: str) -> Path:
    """A folder that holds the release's `vllm/`, without its compiled libraries, and its dist-info."""
    target = CACHE / version
    if not target.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{version}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.is_dir():
                _fetch(version, target)
    return target


def _fetch(version: str, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
        wanted = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", f"vllm=={version}"]
        subprocess.run([*download, "--dest", scratch, *wanted], check=True)
        files = Path(scratch, "files")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(files, [n for n in wheel.namelist() if n.endswith(KEPT) or ".dist-info/" in n])
        files.rename(target)
