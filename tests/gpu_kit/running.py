"""Runs a kit as its user would, and reads what it leaves."""

import json
import os
import subprocess
import tarfile

from markertrace.selftests import interpreter

ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in (*interpreter.ENVIRONMENT, "PYTHONPATH")
}


def run_kit(python, kit, folder, *words, **environment):
    """The finished process, and the files in the one archive that it left in `folder`."""
    command = [*python, kit / "run.py", *words]
    result = subprocess.run(command, cwd=folder, env=ENVIRONMENT | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    (archive,) = folder.glob("*.tar.gz")
    return result, contents(archive)


def contents(path):
    with tarfile.open(path) as archive:
        return {os.path.basename(file.name): archive.extractfile(file).read() for file in archive if file.isfile()}


def statuses(files):
    return {part["name"]: part["status"] for part in json.loads(files["summary.json"])["parts"]}
