"""A release's plans and swap files run as they ran, and its locks are read."""

import shutil
from pathlib import Path

import pytest

from tests.released.rig import BUNDLES, STORED, Server, differences, markertrace, read_json, swap_servers


def run_swap_again(bundle, *flags):
    """Runs ./plan.toml with the bundle's swap file, against a candidate that repeats the bundle's replies and trace.

    Returns the requests that the candidate received.
    """
    startup, trace = (bundle / "logs/startup.log").read_text(), (bundle / "logs/trace.log").read_text()
    headers = [line for line in trace.splitlines(keepends=True) if " header" in line]
    responses = iter(sorted(bundle.glob("responses/*")))

    def answer(body):
        Path("candidate.log").write_text(startup + trace)
        return next(responses).read_bytes()

    Path("startup.log").write_text(startup + "".join(headers))
    Path("router.conf").touch()
    Path("incumbent.up").touch()
    shutil.copyfile(bundle / "swap.toml", "swap.toml")
    with swap_servers() as (_, candidate, _):
        candidate.answer = answer
        markertrace("run", "plan.toml", "--swap", "swap.toml", "--out", "out", *flags)
    return candidate.received


@pytest.mark.parametrize("name", ["private", "old-format"])
def test_a_plan_sends_the_same_requests_and_gets_the_same_answer(name):
    bundle = BUNDLES / name
    shutil.copyfile(bundle / "plan.toml", "plan.toml")
    received = run_swap_again(bundle)
    assert received == [read_json(path) for path in sorted(bundle.glob("requests/*"))]

    stored, now = read_json(bundle / "run.json"), read_json("out/run.json")
    same = {key: stored[key] for key in ("schema", "plan", "status", "answer", "request_limit", "requests", "receipts")}
    assert differences(same, now) == []
    assert (now["restoration"]["operational"], now["restoration"]["functional"]) == ("restored", "passed")


def test_an_images_receipt_and_attestation_are_enclosed_in_a_run():
    bundle, image = BUNDLES / "old-format", STORED / "image"
    shutil.copyfile(bundle / "plan.toml", "plan.toml")
    run_swap_again(bundle, "--build-receipt", image / "build.json", "--attestation", image / "attestation.json")

    checks = {check["name"]: check["status"] for check in read_json("out/run.json")["checks"]}
    assert checks["attestation"] == "passed"
    for name in ("build.json", "attestation.json"):
        assert Path("out", name).read_bytes() == (image / name).read_bytes()


def test_a_plan_and_its_own_patch_have_the_hashes_in_their_lock():
    shutil.copyfile(STORED / "patches/patched.toml", "plan.toml")
    shutil.copyfile(STORED / "patches/site-name.json", "site-name.json")
    run_swap_again(BUNDLES / "old-format")

    stored = read_json(STORED / "patches/patched.lock")
    del stored["source"]
    assert differences(stored, read_json("out/plan.lock")) == []


def test_a_lock_is_read_and_binds_the_releases_own_source():
    """So a later release refuses it as drifted, with exit code 1. What is not a lock gives 2."""
    shutil.copytree(STORED / "patches", ".", dirs_exist_ok=True)
    Path("server.log").touch()
    with Server(lambda body: b"{}") as server:
        command = ("run", "patched.toml", "--endpoint", server.url, "--logs", "server.log", "--out", "out")
        as_frozen = markertrace(*command, exit_code=1)
        with open("patched.toml", "a") as plan:
            plan.write("tp = 2\n")
        with_another_plan = markertrace(*command, exit_code=1)

    assert "patched.lock" in as_frozen and "site-name" not in as_frozen
    assert with_another_plan != as_frozen
    assert not server.received and not Path("out").exists()
