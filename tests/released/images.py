"""The base image of the stored build. It holds vLLM's source, so it is made again each time and never stored."""

import hashlib
import io
import json
import tarfile

SITE = "usr/local/lib/python3.12/dist-packages"
VLLM_VERSION = "0.35.0"
VLLM_FILES = (
    "vllm/__init__.py",
    "vllm/_version.py",
    "vllm/config/model.py",
    "vllm/v1/sample/ops/topk_topp_triton.py",
    "vllm/v1/worker/gpu/model_runner.py",
    "vllm/v1/worker/gpu/sample/sampler.py",
    "vllm/v1/worker/gpu/sample/thinking_budget.py",
    "vllm/v1/worker/worker_base.py",
)


def tar_of(files):
    """The same files always give the same bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def files_in(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isreg()}


def base_layer(site_packages):
    return tar_of({f"{SITE}/{name}": (site_packages / name).read_bytes() for name in VLLM_FILES})


def base_config(layer):
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["vllm", "serve"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    return json.dumps(config).encode()


def image_archive(config, layers):
    """An image as `docker save` writes it."""
    named = {f"{number}.tar": layer for number, layer in enumerate(layers)}
    manifest = [{"Config": "config.json", "RepoTags": [], "Layers": list(named)}]
    return tar_of({**named, "config.json": config, "manifest.json": json.dumps(manifest).encode()})
