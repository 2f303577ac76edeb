"""Coverage-guided fuzzing of the readers, with atheris: make fuzz

An input is a log, a line of "=====", and a response. Checksums are made right again for most inputs, or no mutation
would get past them. A crash is saved under .cache/fuzz; turn it into a test.
"""

import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIVIDER = b"\n=====\n"


def analyze_bytes(data, folder):
    from markertrace.analyzers.analysis import analyze
    from markertrace.analyzers.receipts.table import render_receipt
    from markertrace.format import records

    log, _, response = data.partition(DIVIDER)
    if len(data) % 8:
        log = re.sub(rb"(?m)^(MARKERTRACE/.*) [a-p]{8}$", lambda line: records.seal(line[1])[:-1], log)
    (folder / "log").write_bytes(log)
    (folder / "response").write_bytes(response)
    for options in ({"responses": [folder / "response"], "rules": "stop-aware"}, {}):
        receipt = analyze(logs=[folder / "log"], ranks=[0], **options)
        render_receipt(receipt).encode()
        assert all(entry["reasons"] for entry in receipt.entries() if entry["status"] == "unknown")
        assert b"".join([*receipt.chunks(), *receipt.rows()]).isascii()


def seeds():
    from tests.analyzer.carriers import CARRIERS, carried
    from tests.analyzer.test_carriers import RESPONSE_FORMS
    from tests.traces import compact, traced

    for output, anvil in (("r X! $", True), ("r T X! X a E S $ r", False), ("r r 0! 0!", False)):
        evidence = traced(output, anvil, ranks=1)
        yield from (evidence.log + DIVIDER + form(evidence.responses) for form in RESPONSE_FORMS.values())
        yield from (carried(name, evidence.log) + DIVIDER + compact(evidence.responses[0]) for name in CARRIERS)
    phrase = traced("r p X! a $", ranks=1, forced_end="p X", id="x").with_response(lambda response: response.pop("id"))
    yield phrase.log + DIVIDER + compact(phrase.responses[0])


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["markertrace"]):
        pass

    corpus = ROOT / ".cache" / "fuzz" / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seed for seed in seeds() if len(seed) < 12_000):
        (corpus / f"seed-{number}").write_bytes(seed)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [*sys.argv, "-timeout=10", f"-artifact_prefix={corpus.parent}/", str(corpus)]
        atheris.Setup(arguments, lambda data: analyze_bytes(data, Path(scratch)))
        atheris.Fuzz()
