import py_compile
import shutil
import sys
from pathlib import Path

import pytest

import markertrace
from markertrace.runtime_patches.builds.releases import TOP_P
from scripts.wheels import unpacked
from tests.image.rig import SITE, Rig, require, serve_registry
from tests.patches.trees import small_copy


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    require("crane", "docker-registry", "umoci", "htpasswd")
    folder = tmp_path_factory.mktemp("registry")
    shutil.copytree(Path(markertrace.__file__).parent, folder / "code/markertrace")
    with serve_registry(folder) as host:
        yield Rig(host, folder)


@pytest.fixture(scope="session")
def base(rig):
    """Three layers: a system that nothing should read, vLLM 0.32.0, and bytecode that Python never checks."""
    wheel, pyc = unpacked("0.32.0"), rig.fresh()
    py_compile.compile(wheel / TOP_P, pyc, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    source = Path(SITE, TOP_P)
    cached = source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
    return rig.image(
        rig.layer({"etc/os-release": b"stand-in"}), rig.layer({SITE: wheel}), rig.layer({str(cached): pyc})
    )


@pytest.fixture(scope="session")
def built(rig, base):
    return rig.build(base)


@pytest.fixture(scope="session")
def small_base(rig):
    return rig.image(rig.layer({"etc/os-release": b"small"}), rig.layer({SITE: small_copy("0.32.0", rig.fresh())}))


@pytest.fixture(scope="session")
def small_built(rig, small_base):
    return rig.build(small_base)
