"""Ray's driver drops lines that differ only in words with digits, as two ranks' records would without a checksum."""

import os
import time

from markertrace.analyzers.analysis import analyze
from markertrace.analyzers.logs import trace_lines
from markertrace.format.records import parse
from tests.conftest import ROOT
from tests.ray_cluster import run_with_ray


def print_through_actors(*files):
    import ray

    @ray.remote(num_cpus=0)
    class Rank:
        def say(self, lines):
            for line in [b"loading shard %d\n" % os.getpid(), *lines]:
                os.write(1, line)

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
    ranks = [Rank.remote() for _ in files]
    ray.get([rank.say.remote([]) for rank in ranks])
    ray.get([rank.say.remote(file.read_bytes().splitlines(True)) for rank, file in zip(ranks, files, strict=True)])
    time.sleep(7)  # Ray holds what it takes for repeats for five seconds
    ray.shutdown()


def test_a_recorded_trace_survives_rays_deduplication(tmp_path):

    recorded = ROOT / "tests" / "golden" / "tp2"
    lines = list(trace_lines(recorded / "worker.log"))
    for rank in (0, 1):
        (tmp_path / f"{rank}").write_bytes(b"".join(line + b"\n" for line in lines if parse(line).rank == rank))
    driver = run_with_ray(f"{__name__}:print_through_actors", tmp_path / "0", tmp_path / "1")
    assert b"across cluster]" in driver  # so de-duplication was on
    (tmp_path / "driver.log").write_bytes(driver)
    through_ray, clean = (
        analyze(logs=[log], responses=[recorded / "responses"]).document()
        for log in (tmp_path / "driver.log", recorded / "worker.log")
    )
    assert through_ray["requests"] == clean["requests"]
    assert through_ray["summary"]["closes"]["forced"] > 0
