"""ROCm, Confidential Computing and a faulty CuPy. None can be had on demand, so the driver's answers are made up."""

import json
from types import SimpleNamespace

import pytest
import torch

from markertrace.errors import MarkertraceError
from markertrace.format.header import PASSED
from markertrace.selftests import command, devices, gates, loading, marker_cases
from markertrace.selftests.results import GateResult, SelftestReceipt
from markertrace.selftests.witness import Witness
from tests.selftests.builds import BUILD
from tests.traces import traced

GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(device, monkeypatch):
    properties = SimpleNamespace(name="a made-up GPU", uuid="1", major=9, minor=4, gcnArchName="gfx942")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)


def passed_on(device):
    return SelftestReceipt(
        devices.describe(device), BUILD, GateResult("marker", 1, 1, PASSED), GateResult("sampling", 1, 1, PASSED)
    )


def test_nothing_that_the_command_writes_calls_rocm_cuda(gpu, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(loading, "find_devices", lambda *args: [GPU])
    monkeypatch.setattr(loading, "load_vllm", lambda *args: loading.LoadedVllm(BUILD, "v2"))
    monkeypatch.setattr(gates, "run", lambda device, *args: passed_on(device))
    assert command.main(["--output", str(tmp_path / "json"), "--junit", str(tmp_path / "xml")]) == 0
    printed, written, junit = capfd.readouterr().out, (tmp_path / "json").read_text(), (tmp_path / "xml").read_text()
    assert "on rocm:0 (a made-up GPU), which is ROCm and not CUDA" in printed
    assert "marker gate on rocm:0" in junit
    assert "cuda" not in (printed + written + junit).replace("not CUDA", "").lower()
    assert json.loads(written)["devices"][0]["device"]["hip"] == "7.0"


def test_a_trace_from_rocm_reconciles_and_is_not_a_cuda_run(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    receipt = passed_on(GPU)

    def as_on_rocm(header):
        header.update(device=receipt.device, selftest=header["selftest"] | {"device": receipt.summary().device})

    evidence = traced("r X! a $").edited(as_on_rocm, kind="header")
    evidence = evidence.edited(lambda logged: logged.update(device=receipt.to_json()["device"]), kind="selftest")
    analysis = evidence.receipt()
    assert (analysis["status"], analysis["servers"][0]["selftest_device"] == "cuda") == ("reconciled", False)


@pytest.mark.parametrize(("feature", "confidential"), [(0, False), (1, True)])
def test_confidential_computing_is_named_with_its_cost(gpu, monkeypatch, feature, confidential):
    from vllm.third_party import pynvml

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    state = pynvml.c_nvmlConfComputeSystemState_t(ccFeature=feature)
    monkeypatch.setattr(pynvml, "nvmlSystemGetConfComputeState", lambda: state)
    receipt = passed_on(GPU)
    assert (receipt.device["type"], receipt.device["confidential_compute"]) == ("cuda", confidential)
    assert ("Confidential Computing, where a traced step waits" in receipt.headline) == confidential


def test_a_driver_that_does_not_say_is_not_taken_to_say_no(gpu, monkeypatch):
    from vllm.third_party import pynvml

    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    assert devices.describe(GPU)["confidential_compute"] is None


@pytest.fixture
def faulty_cupy(monkeypatch):
    """A witness that loads, and raises at its first launch. The gate is cut to one scenario for each trial."""

    class Faulty(Witness):
        def __init__(self, device):
            super().__init__(device)
            self.facts = {"present": True}

        def _launch(self, *args):
            raise RuntimeError("CUDA_ERROR_INVALID_HANDLE")

    monkeypatch.setattr(gates, "Witness", Faulty)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    for name in ("for_any_markers", "for_long_markers"):
        stock = getattr(marker_cases, name)
        monkeypatch.setattr(marker_cases, name, lambda *args, stock=stock: stock(*args)[:1])


def test_a_cupy_fault_is_recorded_and_the_gate_passes_without_it(device, faulty_cupy):
    receipt = gates.run(device, BUILD, gates.GateOptions(waive_sampling=True), timed_out=None)
    assert (receipt.failure, receipt.status, bool(receipt.marker.cases)) == ("", "passed", True)
    assert (receipt.device["cupy_failed"], receipt.witness["present"]) == (True, False)
    assert "CUDA_ERROR_INVALID_HANDLE" in receipt.witness["reason"]
    assert receipt.headline.endswith("with no witness as CuPy failed")


def test_a_cupy_fault_stops_a_run_that_requires_cupy(device, faulty_cupy):
    with pytest.raises(MarkertraceError, match="CuPy is required, but CuPy failed while it read"):
        gates.run(device, BUILD, gates.GateOptions(require_cupy=True), timed_out=None)


def test_a_cupy_fault_that_spoils_the_device_is_not_blamed_on_vllm(device, faulty_cupy, monkeypatch):
    waits = []

    def fails_the_second_time(device):
        waits.append(device)
        if len(waits) > 1:
            raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", fails_the_second_time)
    with pytest.raises(MarkertraceError, match=r"CuPy failed .* left the device unusable"):
        gates.Witness(device).read(torch.zeros(1, 4, device=device), 1.0)


def test_free_memory_is_recorded_before_and_after(device, faulty_cupy, monkeypatch):
    readings = iter([5000, 4900])
    monkeypatch.setattr(devices, "free_bytes", lambda device: next(readings))
    receipt = gates.run(device, BUILD, gates.GateOptions(waive_sampling=True), timed_out=None)
    assert receipt.to_json()["free_bytes"] == {"before": 5000, "after": 4900}
