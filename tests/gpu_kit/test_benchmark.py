"""The GPU benchmark's own checks, on vLLM's real sampler with a small vocabulary."""

import json

import pytest

from benchmarks import gpu
from benchmarks.targets import Figure
from gpu_kit.parts import PARTS, Finished
from markertrace.format.header import Markers
from tests.selftests.builds import BUILD


@pytest.fixture
def small(device, monkeypatch):
    from benchmarks import soak, steps

    for module in (soak, steps):
        monkeypatch.setattr(module, "OPEN", 200)
    monkeypatch.setattr(soak, "CLOSE", 201)
    monkeypatch.setattr(soak, "ON_A_CPU", soak.WaveSize(requests=2, steps=5))
    monkeypatch.setattr(steps, "MARKERS", Markers((200,), (201,), (201,)))
    monkeypatch.setattr(steps, "VOCABULARY", 256)
    monkeypatch.setattr(steps.logits_for, "__defaults__", (256,))


def test_the_soak_passes_until_a_slab_is_lost(device, small, monkeypatch, tmp_path_factory):
    from benchmarks import soak
    from markertrace.runtime_patches.tracer.ring import Ring

    sound, *_ = soak.measure(device, tmp_path_factory.mktemp("sound"), 0)
    stock = Ring.pop
    monkeypatch.setattr(Ring, "pop", lambda ring: stock(ring)[1:])
    faulty, *_ = soak.measure(device, tmp_path_factory.mktemp("faulty"), 0)
    assert (sound.missed, faulty.missed) == (False, True)


def test_the_live_part_passes_until_notes_land_after_their_tokens(device, small, monkeypatch, tmp_path_factory):
    from benchmarks import live_order
    from markertrace.runtime_patches.live.worker import NoteSender

    sound, *_ = live_order.measure(device, tmp_path_factory.mktemp("sound"), 0)
    stock, copies = NoteSender._copy, []

    def one_step_late(sender, notes):
        copies.append(stock(sender, notes))
        return copies[-2:][0]

    monkeypatch.setattr(NoteSender, "_copy", one_step_late)
    faulty, *_ = live_order.measure(device, tmp_path_factory.mktemp("faulty"), 0)
    assert (sound.missed, faulty.missed) == (False, True)


def test_a_word_that_never_arrives_ends_the_soak_and_is_named(device, small, monkeypatch, tmp_path):
    from benchmarks import soak
    from markertrace.runtime_patches.tracer.layout import NOT_ARRIVED
    from markertrace.runtime_patches.tracer.ring import Ring

    stock = Ring.push

    def push_all_but_a_word(ring, slabs):
        slabs[-1, -1, -1] = NOT_ARRIVED
        return stock(ring, slabs)

    monkeypatch.setattr(Ring, "push", push_all_but_a_word)
    monkeypatch.setattr(soak, "MAX_ARRIVAL_S", 0.2)
    figure, *_ = soak.measure(device, tmp_path, 0)
    assert figure.missed and "never arrived" in figure.detail


@pytest.mark.parametrize(
    ("ratio", "given_up", "status"), [(1.0, 0, "passed"), (1.2, 0, "too_slow"), (1.2, 1, "failed")]
)
def test_a_slow_step_is_told_from_a_fault(ratio, given_up, status):
    figures = [Figure("traced", ratio, 1.05), Figure("given up", given_up, 0, "")]
    finished = Finished(int(status != "passed"), "the last line", {"figures": [each._asdict() for each in figures]})
    (part,) = (part for part in PARTS if part.name == "steps")
    assert part.judge(finished).status == status


@pytest.mark.parametrize(("ring", "copies"), [("copied", 10), ("mapped", 0)])
def test_the_soak_launches_directly_into_the_ring_that_it_names(device, small, monkeypatch, tmp_path, ring, copies):
    from benchmarks import soak
    from markertrace.runtime_patches.tracer.launchers import PlainLauncher
    from markertrace.runtime_patches.tracer.ring import Ring

    stock, pushes = Ring.push, []
    monkeypatch.setattr(Ring, "push", lambda *args: pushes.append(args) or stock(*args))
    monkeypatch.delattr(PlainLauncher, "launch")
    figure, *_ = soak.measure(device, tmp_path, 0, ring)
    assert (figure.missed, len(pushes)) == (False, copies)


def test_the_mapped_soak_is_skipped_under_confidential_computing(device, monkeypatch, capsys):
    confidential = {"type": "cuda", "index": 0, "name": "H100", "confidential_compute": True}
    monkeypatch.setattr(gpu.loading, "open_device", lambda *args: (device, BUILD))
    monkeypatch.setattr("markertrace.selftests.devices.describe", lambda device: confidential)
    (part,) = (part for part in PARTS if part.name == "soak-mapped")
    exit_code = gpu.main(part.arguments[1:])
    assert (exit_code, part.judge(Finished(exit_code, capsys.readouterr().err, None)).status) == (2, "skipped")


def test_only_the_traced_step_has_a_target(device, small, monkeypatch, tmp_path):
    from benchmarks import step_times

    monkeypatch.setattr(step_times, "MIN_ROUNDS", 1)
    traced, *baselines, given_up = step_times._compare(device, tmp_path, requests=1, burst=2, seconds=0)
    assert (traced.name, traced.limit, given_up.value) == ("1 requests: traced step, over untraced", 1.05, 0)
    assert [baseline.limit for baseline in baselines] == [None, None]


@pytest.mark.parametrize(("ratio", "exit_code"), [(1.05, 0), (1.06, 1), (float("nan"), 1)])
def test_a_missed_target_exits_1_and_is_stored(device, monkeypatch, tmp_path, ratio, exit_code):
    monkeypatch.setattr(gpu.loading, "open_device", lambda *args: (device, BUILD))
    monkeypatch.setattr(gpu, "_measure", lambda *args: [Figure("traced", ratio, 1.05), Figure("a baseline", 9.0)])
    assert gpu.main(["--output", str(tmp_path / "figures")]) == exit_code
    assert len(json.loads((tmp_path / "figures").read_text())["figures"]) == 2
