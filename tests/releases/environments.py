"""One environment for each release, with the torch that it pins and this checkout. Each takes about 8 GB."""

import fcntl
import subprocess
import sys
from importlib.metadata import version as installed
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache" / "environments"


def python_with(version):
    if installed("vllm") == version:
        return Path(sys.executable)
    folder = CACHE / version
    python, uv = folder / "bin/python", [sys.executable, "-m", "uv", "--quiet"]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{version}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not python.exists():
            subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
        wanted = [f"vllm=={version}", "--editable", ROOT]
        subprocess.run([*uv, "pip", "install", "--python", python, *wanted], check=True)
    return python


def site_packages(python):
    return Path(
        subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()
    )


def quick_start_settings(version):
    """Variables that spare a release's server minutes of work as it starts."""
    return {
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CACHE_ROOT": str(ROOT / ".cache" / "vllm" / version),  # releases overwrite each other's entries
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing that package starts a compiler, for CUDA code
    }


def release_environment(version, site=None):
    """`site` holds a vLLM to use in place of the installed one."""
    path = ":".join(map(str, filter(None, [site, ROOT])))
    return quick_start_settings(version) | {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1"}
