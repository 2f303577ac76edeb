"""imports.toml can forbid only the libraries that it names. These tests allow only the ones that they name."""

import ast
import sys

from markertrace import source


def imported(files):
    found = set()
    for path in files.values():
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                found.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module.partition(".")[0])
    return found - {"markertrace"}


def libraries(files):
    return imported(files) - sys.stdlib_module_names


def test_rules_and_findings_import_nothing_that_can_reach_outside():
    packages = ("analyzers/facts/", "analyzers/verdicts/", "analyzers/findings/")
    pure = {name: path for name, path in source.all_files().items() if name.startswith(packages)}
    assert imported(pure) == {
        "__future__",
        "bisect",
        "collections",
        "dataclasses",
        "enum",
        "functools",
        "itertools",
        "re",
        "typing",
    }


def test_a_replay_imports_no_library_but_two_optional_ones():
    replay = {name: path for name, path in source.all_files().items() if name.startswith("analyzers/")}
    assert libraries(replay | source.analyzer_files()) == {"orjson", "tokenizers"}


def test_code_in_an_image_imports_only_what_vllm_brings_and_the_optional_cupy():
    brought = {"numpy", "orjson", "prometheus_client", "tokenizers", "torch", "triton", "vllm"}
    assert libraries(source.image_files()) - brought <= {"cupy", "cupy_backends"}
