import io
import json
import tarfile

import pytest

from markertrace.runtime_patches.builds.releases import TOP_P
from tests.image.rig import ALL, SITE, codes, digest
from tests.patches.trees import small_copy


@pytest.fixture
def image(small_built):
    return small_built[0]["image"]["name"]


@pytest.fixture
def receipt(small_built):
    return small_built[1]


@pytest.fixture(scope="module")
def our_layer(rig, small_base):
    context = rig.fresh()
    rig.build(small_base, "--context", context)
    return context / "layer.tar"


def assemble(rig, base, layer, small_built):
    labels = [f"--label={key}={value}" for key, value in small_built[0]["platforms"][0]["labels"].items()]
    return rig.crane("mutate", base, "--append", layer, *labels, "-t", rig.tag())


def rewritten(source, target, change):
    with tarfile.open(source) as old, tarfile.open(target, "w") as new:
        for member in old:
            content = change(member, old.extractfile(member).read()) if member.isreg() else b""
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))
    return target


def test_the_built_image_is_attested_without_pulling_its_base(rig, base, built):
    output = rig.fresh(".json")
    with rig.blobs_fetched() as fetched:
        said = rig.markertrace("image", "attest", built[0]["image"]["name"], "--receipt", built[1], "--output", output)
    attestation = json.loads(output.read_text())
    assert said.startswith("passed")
    assert (attestation["status"], attestation["image"]) == ("passed", built[0]["image"])
    assert f"sha256:{attestation['build_receipt_sha256']}" == digest(built[1].read_bytes())
    assert fetched
    assert not fetched & {layer["digest"] for layer in rig.manifest(base)["layers"]}


def test_a_reviewer_needs_no_receipt(rig, small_base, image):
    assert rig.markertrace("image", "attest", image, "--base", small_base, "--patch", *ALL).startswith("passed")
    assert "layer_changed" in rig.markertrace(
        "image", "attest", image, "--base", small_base, "--patch", *ALL[:2], exit=1
    )


def test_the_labels_say_what_to_compose_again_and_are_not_taken_on_trust(rig, small_base, small_built, image):
    found = json.loads(rig.markertrace("image", "attest", image, "--json"))
    assert (found["status"], found["base"], found["patches"]) == (
        "passed",
        *map(small_built[0].get, ("base", "patches")),
    )
    assert rig.markertrace("image", "attest", image, "--base", small_base).startswith("passed")
    understated = rig.crane("mutate", image, "--label=markertrace.patches=none", "-t", rig.tag())
    assert codes(json.loads(rig.markertrace("image", "attest", understated, "--json", exit=1))) == ["layer_changed"]
    own = rig.crane("mutate", image, "--label=markertrace.patches=mine@sha256:0", "-t", rig.tag())
    assert "mine, which is not a shipped one" in rig.markertrace("image", "attest", own, exit=2)
    assert "Give --receipt" in rig.markertrace("image", "attest", small_base, exit=2)


def test_a_changed_base_file_is_caught(rig, small_built, our_layer, receipt, tmp_path):
    (small_copy("0.32.0", tmp_path) / "vllm/__init__.py").write_text("changed = True\n")
    other = rig.image(rig.layer({"etc/os-release": b"small"}), rig.layer({SITE: tmp_path}))
    assert codes(rig.attest(assemble(rig, other, our_layer, small_built), receipt, exit=1)) == ["base_changed"]


@pytest.mark.parametrize("what", ["content", "mode", "name"])
def test_a_changed_layer_is_caught(rig, small_base, small_built, our_layer, receipt, what):
    def change(member, content):
        if member.name.endswith(TOP_P):
            member.mode = 0o4755 if what == "mode" else member.mode
            member.name += "~" * (what == "name")
            return content + b"\n" * (what == "content")
        return content

    image = assemble(rig, small_base, rewritten(our_layer, rig.fresh(".tar"), change), small_built)
    [reason] = rig.attest(image, receipt, exit=1)["reasons"]
    assert reason["code"] == "layer_changed"
    assert f"/{SITE}/{TOP_P} differs" in reason["message"]


def test_an_extra_layer_is_caught(rig, image, receipt):
    assert codes(rig.attest(rig.append(image, rig.layer({"etc/motd": b""})), receipt, exit=1)) == ["extra_layer"]


def test_the_base_itself_is_not_attested(rig, small_base, receipt):
    assert codes(rig.attest(small_base, receipt, exit=1))[0] == "layer_missing"


@pytest.mark.parametrize(
    ("flag", "code"),
    [
        ("--entrypoint=sh", "config_changed"),
        ("--env=MARKERTRACE=1", "config_changed"),
        ("--label=markertrace.patches=none", "label_changed"),
        ("--set-platform=linux/arm64", "unknown_platform"),
    ],
)
def test_a_changed_setting_is_caught(rig, image, receipt, flag, code):
    assert codes(rig.attest(rig.crane("mutate", image, flag, "-t", rig.tag()), receipt, exit=1)) == [code]


def test_a_layer_that_is_not_what_the_configuration_claims_is_caught(rig, image, receipt):
    archive = rig.save(image)
    assert rig.attest(archive, receipt)["status"] == "passed"
    bottom = rig.manifest(image)["layers"][0]["digest"].removeprefix("sha256:")
    other = rig.layer({"etc/os-release": b"other"}).read_bytes()
    forged = rewritten(archive, rig.fresh(".tar"), lambda member, content: other if bottom in member.name else content)
    assert codes(rig.attest(forged, receipt, exit=1)) == ["layer_damaged"]


@pytest.mark.parametrize("text", ["", "{}", '{"schema": "markertrace-build/1", "status": "refused", "reasons": []}'])
def test_what_is_not_a_receipt_is_refused(rig, image, tmp_path, text):
    (tmp_path / "receipt.json").write_text(text)
    assert "is not the markertrace-build/1" in rig.markertrace(
        "image", "attest", image, "--receipt", tmp_path / "receipt.json", exit=2
    )


@pytest.mark.parametrize("pick", [lambda receipt: receipt["base"], lambda receipt: receipt["patches"][0]])
def test_a_receipt_cannot_lend_an_image_another_base_or_patch(rig, image, receipt, tmp_path, pick):
    document = json.loads(receipt.read_text())
    pick(document)["digest"] = digest(b"another")
    (tmp_path / "edited.json").write_text(json.dumps(document))
    assert codes(rig.attest(image, tmp_path / "edited.json", exit=1)) == ["receipt_edited"]
