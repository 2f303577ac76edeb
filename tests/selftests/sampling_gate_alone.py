"""Runs the sampling gate on an unpacked wheel, which needs a process of its own. Prints the cases that failed.

Any further arguments are the batches' rows.
"""

import json
import sys
from pathlib import Path

from markertrace.selftests import loading, sampling_gate
from markertrace.selftests.results import GateResult

if __name__ == "__main__":
    device, build = loading.open_device("cpu", Path(sys.argv[1]))
    shapes = [sampling_gate.CPU_SHAPES[-1]._replace(rows=int(rows)) for rows in sys.argv[2:]]
    cases = sampling_gate.run(GateResult("sampling", 0, 0), device, build, shapes)
    print(json.dumps([case.name for case in cases if case.problem]))
