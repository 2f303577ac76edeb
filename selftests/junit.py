"""A selftest's results as JUnit XML."""

from __future__ import annotations

from typing import Any
from xml.etree import ElementTree

from markertrace.format.header import CPU, Device
from markertrace.text import printable

_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(document: dict[str, Any]) -> bytes:
    root = ElementTree.Element("testsuites", name=f"markertrace selftest, vLLM from an {document['vllm_from']}")
    if document["error"]:
        _case(_suite(root, "set-up", 0), "set-up", "error", document["error"])
    for device in document["not_tested"]:
        _case(_suite(root, device, 0), "both gates", "skipped", "not tested")
    for receipt in document["devices"]:
        for name in ("marker", "sampling"):
            _add_gate(root, name, receipt[name], receipt["device"])
    for element in (*root, root):
        for count, tag in _COUNTED_TAGS.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # Jenkins's schema has it only for a suite
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _add_gate(root: ElementTree.Element, name: str, gate: dict[str, Any], device: Device) -> None:
    place = "cpu interpreter" if device["type"] == CPU else f"{device['type']}:{device['index']}"
    suite = _suite(root, f"{name} gate on {place}", gate["seconds"])
    for case in gate["cases"]:
        _case(suite, case["name"], None if case["passed"] else "failure", case.get("problem", ""))
    if not gate["cases"]:
        _case(suite, f"{name} gate", "skipped", gate["status"].replace("_", " "))


def _suite(root: ElementTree.Element, name: str, seconds: float) -> ElementTree.Element:
    return ElementTree.SubElement(root, "testsuite", name=name, time=str(seconds))


def _case(suite: ElementTree.Element, name: str, outcome: str | None, message: str) -> None:
    """Only gates are timed, and some readers want a time on each case."""
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")
    if outcome:
        # GitLab shows only the text, and Jenkins only the attribute.
        ElementTree.SubElement(case, outcome, message=printable(message)).text = printable(message)
