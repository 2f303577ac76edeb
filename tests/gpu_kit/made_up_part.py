"""A part that behaves as its first argument says. It stands in for faults that the real parts do not have."""

import json
import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    behaviour, output = sys.argv[1], Path(sys.argv[-1])
    print(f"{behaviour} on GPUs {os.environ['CUDA_VISIBLE_DEVICES']}")
    if behaviour == "machine":
        machine = {"place": "a made-up GPU", "device": {"type": "cuda"}, "torch": "1", "triton": "2"}
        output.write_text(json.dumps(machine))
    elif behaviour == "fails":
        sys.exit(1)
    elif behaviour == "hangs":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pause()
    elif behaviour.startswith("SIG"):
        os.kill(os.getppid(), signal.Signals[behaviour])
        signal.alarm(20)
        signal.pause()
