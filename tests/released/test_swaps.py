"""What a release left half done at a site is finished, or undone."""

import json
import shutil
import socket
import tomllib
from pathlib import Path

import pytest

from tests.released.rig import (
    BUNDLES,
    STORED,
    Server,
    copy_bundle,
    differences,
    failed_swaps_site,
    fill_in,
    markertrace,
    read_json,
    swap_servers,
    verdicts_in,
)

KILLED = {"killed": [[(27, "sampled")]], "killed-old-format": [[(2, "forced"), (4, "sampled")]]}


def settle_here(addresses):
    """Makes ./out the very folder that the killed run wrote, by filling in its place and its ports."""
    out = Path("out").resolve()
    site = read_json(out / "site.json")
    folder = {site["folder"]: str(out.parent)}
    origin = {site["origin"]: f"{socket.gethostname()}:{out.stat().st_uid}:{out.stat().st_ino}:{out}"}
    fill_in(out / "site.json", origin | folder | addresses)
    fill_in(out / "journal.jsonl", folder)
    fill_in(out / "swap.toml", addresses)
    (out / ".reserve").write_bytes(b"disk space that the run held back")


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_swap_is_restored(name):
    """It was killed after the first reply, with the incumbent down and the trace still in the candidate's log."""
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    with swap_servers() as (incumbent, candidate, addresses):
        settle_here(addresses)
        journal = Path("out/journal.jsonl").read_text()
        assert candidate.is_up and not incumbent.is_up
        markertrace("restore", "out")

    assert incumbent.is_up and not candidate.is_up
    assert (len(incumbent.received), len(candidate.received)) == (1, 0)
    restoration = read_json("out/restoration.json")
    assert (restoration["operational"], restoration["functional"]) == ("restored", "passed")
    assert {check["status"] for check in restoration["checks"]} == {"passed"}

    outcome = read_json("out/run.json")
    assert [stop["code"] for stop in outcome["stopped"]] == ["killed"]
    assert verdicts_in(outcome) == KILLED[name]
    assert Path("out/journal.jsonl").read_text().startswith(journal)
    assert not Path("out/.reserve").exists()
    markertrace("bundle", "replay", "out")


def test_a_copy_of_a_killed_swap_needs_its_swap_file_named():
    shutil.copytree(STORED / "killed", ".", dirs_exist_ok=True)
    fill_in(Path("out/journal.jsonl"), {read_json("out/site.json")["folder"]: str(Path.cwd())})
    with swap_servers() as (incumbent, candidate, _):
        assert "--swap" in markertrace("restore", "out", exit_code=1)
        assert not incumbent.is_up
        markertrace("restore", "out", "--swap", "swap.toml")

    assert incumbent.is_up and not candidate.is_up
    assert read_json("out/restoration.json")["operational"] == "restored"


def test_a_failed_restoration_is_tried_again():
    bundle = copy_bundle("failed")
    with failed_swaps_site() as incumbent:
        markertrace("restore", bundle, "--swap", "swap.toml")

    first, second = read_json(bundle / "restoration.json"), read_json(bundle / "restoration.2.json")
    assert incumbent.is_up
    assert (first["operational"], second["operational"], second["functional"]) == ("failed", "restored", "passed")
    assert differences(first["before"], second["before"]) == []
    markertrace("bundle", "verify", bundle)


@pytest.fixture
def promotion():
    return read_json(BUNDLES / "promoted/promotions/promotion.2.json")


@pytest.fixture
def router(promotion):
    """The stored switch file's site. The router gives the stored reply of the server that live.conf names."""
    replies = {"old": promotion["before"]["tool_call_reply"], "new": promotion["switched"]["tool_call_reply"]}
    shutil.copytree(STORED / "switch", ".", dirs_exist_ok=True)
    switch = Path("switch.toml")
    with Server(lambda body: replies[serving()].encode()) as server:
        fill_in(switch, {tomllib.loads(switch.read_text())["router"]: server.url})
        yield server


def serving():
    return Path("live.conf").read_text().split()[0]


def test_a_qualification_clears_a_promotion(router, promotion):
    shutil.copyfile("old.conf", "live.conf")
    record = json.loads(markertrace("promote", copy_bundle("qualified"), "--confirm", "--json"))
    assert serving() == "new"
    # The time is today's, and the switch file has another port.
    del promotion["at"], promotion["switch_sha256"]
    assert differences(promotion, record) == []


def test_a_promotion_is_remembered_and_rolled_back(router, promotion):
    bundle = copy_bundle("promoted")
    assert promotion["at"] in markertrace("promote", bundle, "--dry-run", exit_code=1)
    assert serving() == "new"

    record = json.loads(markertrace("rollback", bundle, "--json"))
    assert (serving(), record["state"]) == ("old", "rolled_back")
    assert differences(promotion["before"], record["restored"]) == []
    assert differences(promotion["switched"], record["switched"]) == []
    assert read_json(bundle / "promotions/promotion.3.json")["state"] == "rolled_back"
    markertrace("bundle", "verify", bundle)
