"""docs/reference/architecture.md stays true to the tree."""

import re

import pytest

from tests.conftest import ROOT

PAGE = (ROOT / "docs/reference/architecture.md").read_text()
SIZES = re.findall(r"(?m)^\| [^|]+ \| (`[^|]+) \| ([0-9,]+) \|$", PAGE)


def python_files(pattern):
    return list(ROOT.glob(f"{pattern}*.py" if pattern.endswith("/") else pattern))


def test_every_place_that_it_names_exists():
    places = re.findall(r"`((?:analyzers|markertrace|plans|runtime_patches|selftests|tests)/[\w/.]*)`", PAGE)
    assert len(places) > 30
    assert [place for place in places if not (ROOT / place).exists()] == []


def test_every_package_is_on_the_map():
    tops = ("analyzers", "markertrace", "plans", "runtime_patches")
    packages = [path.parent for top in tops for path in (ROOT / top).glob("*/__init__.py")]
    names = [f"`{package.relative_to(ROOT)}/`" for package in packages if not package.is_symlink()]
    assert [name for name in names if name not in PAGE] == []


def test_the_sizes_of_what_a_verdict_depends_on_are_true():
    assert len(SIZES) == 3
    for patterns, stated in SIZES:
        files = [path for pattern in re.findall("`(.+?)`", patterns) for path in python_files(pattern)]
        lines = sum(len(path.read_text().splitlines()) for path in files)
        assert lines == pytest.approx(int(stated.replace(",", "")), rel=0.1), patterns
