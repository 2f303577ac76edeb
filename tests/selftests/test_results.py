from markertrace.format import records
from markertrace.format.header import FAILED, FAILED_SELFTEST_PREFIX, Device
from markertrace.runtime_patches.tracer.log import TraceLog
from markertrace.runtime_patches.tracer.sinks import Folder
from markertrace.selftests.results import CaseResult, GateResult, SelftestReceipt
from tests.selftests.builds import BUILD

PROCESS = "00000000.0.abcdef"


def test_a_failed_receipt_says_so_at_the_start_of_its_first_line(tmp_path):
    marker = GateResult("marker", 1, 1, FAILED, [CaseResult("a case", "it went wrong " * 100)])
    receipt = SelftestReceipt(Device(type="cpu"), BUILD, marker, GateResult("sampling", 1, 1))
    TraceLog(PROCESS, Folder(tmp_path, PROCESS, None)).announce(receipt.to_json(), None)
    first, *rest = next(tmp_path.iterdir()).read_bytes().splitlines()
    assert rest
    assert records.parse(first).body.startswith(FAILED_SELFTEST_PREFIX)
