"""Checks that an image is its base plus exactly one known layer."""

from __future__ import annotations

from collections.abc import Iterator

from markertrace.errors import MarkertraceError, Refused
from markertrace.runtime_patches.image import build_record
from markertrace.runtime_patches.image.build_record import Attestation, BuildReceipt, ImageFault, Pinned, PlatformBuild
from markertrace.runtime_patches.image.images import Image, ImageSource, verify
from markertrace.runtime_patches.image.layer import listing
from markertrace.runtime_patches.image.recipe import Recipe, prepare, receipt_of
from markertrace.runtime_patches.patches.catalog import catalog
from markertrace.text import shorten


def attest(source: ImageSource, receipt: BuildReceipt, receipt_sha256: str | None) -> Attestation:
    # An engine packs a context's files again, so there the layer's files are compared, and not its bytes.
    exact = receipt.status == "built"
    expected = {record.platform: record for record in receipt.platforms}
    reasons = []
    for image in source.images:
        for fault in _faults(image, expected.get(image.platform), exact):
            reasons.append(ImageFault(fault.code, f"{image.platform}: {fault.message}"))
    if not _agrees_with_its_labels(receipt):
        reasons.append(ImageFault("receipt_edited", "The receipt's base or patches are not those in its own labels."))
    return Attestation(
        status="failed" if reasons else "passed",
        image=Pinned(source.name, source.digest),
        base=receipt.base,
        patches=receipt.patches,
        platforms=[image.platform for image in source.images],
        build_receipt_sha256=receipt_sha256,
        reasons=reasons,
        other_ids=[each for each in source.other_ids if each != source.digest],
    )


def attest_from_base(source: ImageSource, base: ImageSource, recipe: Recipe) -> Attestation:
    """Attest with no build receipt, by composing the layer again. Only the revision label goes unchecked."""
    revision = source.images[0].labels.get(build_record.REVISION, "")
    return attest(source, receipt_of(base, prepare(base, recipe, revision), None), None)


def labelled_base(source: ImageSource) -> str:
    name = source.images[0].labels.get(build_record.BASE_NAME)
    if name is None:
        raise MarkertraceError(
            f"No label of {source.name} names a base in a registry. Give --receipt FILE, or --base and --patch."
        )
    return name


def labelled_patches(source: ImageSource) -> list[str]:
    """The patches that the labels name. They must be shipped ones, so that no label chooses a file to read."""
    labels = " ".join(image.labels.get(build_record.PATCHES, "") for image in source.images)
    names = list(dict.fromkeys(entry.partition("@")[0] for entry in labels.split() if entry != "none"))
    if own := [name for name in names if name not in catalog()]:
        raise MarkertraceError(
            f"{source.name} has the patch {shorten(own[0])}, which is not a shipped one. "
            "Give --receipt FILE, or name every patch and manifest in --patch."
        )
    return names


def _agrees_with_its_labels(receipt: BuildReceipt) -> bool:
    """The attestation repeats the receipt's base and patches, and it is the labels that tie those to the image."""
    return receipt.patches == build_record.patches_of(receipt.platforms) and all(
        record.labels.get(build_record.PATCHES) == build_record.patches_label(record.patches)
        and record.labels.get(build_record.BASE_DIGEST) == receipt.base.digest
        and record.labels.get(build_record.BASE_NAME, receipt.base.name) == receipt.base.name
        for record in receipt.platforms
    )


def _faults(image: Image, expected: PlatformBuild | None, exact: bool) -> Iterator[ImageFault]:
    if expected is None:
        yield ImageFault("unknown_platform", "no layer was built for this platform.")
        return
    try:
        yield from _base_is_unchanged(image, expected)
        yield from _layer_is_ours(image, expected, exact)
    except Refused as error:
        yield ImageFault("layer_damaged", str(error))
    yield from _runs_as_the_base_does(image, expected)


def _base_is_unchanged(image: Image, expected: PlatformBuild) -> Iterator[ImageFault]:
    for number, (layer, stock) in enumerate(zip(image.layers, expected.base_layers, strict=False), start=1):
        if layer.diff_id != stock.diff_id:
            yield ImageFault("base_changed", f"layer {number} is {layer.diff_id}, and the base's is {stock.diff_id}.")
        elif layer.blob is None or layer.blob != stock.blob:
            # The same blob is the same bytes. Any other only claims to be, until it is read.
            verify(layer)


def _layer_is_ours(image: Image, expected: PlatformBuild, exact: bool) -> Iterator[ImageFault]:
    count = len(expected.base_layers)
    if len(image.layers) <= count:
        yield ImageFault("layer_missing", f"it has {len(image.layers)} layers, not the base's {count} and one more.")
        return
    ours, *extra = image.layers[count:]
    for number, layer in enumerate(extra, start=count + 2):
        yield ImageFault("extra_layer", f"layer {number}, {layer.diff_id}, is one more than was built.")
    verify(ours)
    found = listing(ours)
    changed = sorted(path for path in {*found, *expected.files} if found.get(path) != expected.files.get(path))
    if changed:
        first = changed[0]
        others = f" So do {len(changed) - 1} more paths." if len(changed) > 1 else ""
        yield ImageFault(
            "layer_changed",
            f"/{first} differs in the added layer: expected {expected.files.get(first, 'no file')}, "
            f"found {found.get(first, 'no file')}.{others}",
        )
    elif exact and ours.diff_id != expected.layer:
        yield ImageFault("layer_changed", f"the added layer is {ours.diff_id}, and {expected.layer} was built.")


def _runs_as_the_base_does(image: Image, expected: PlatformBuild) -> Iterator[ImageFault]:
    settings = build_record.settings_of(image)
    for key in sorted({*settings, *expected.base_settings}):
        if settings.get(key) != expected.base_settings.get(key):
            yield ImageFault("config_changed", f"its {key} setting is not the base's.")
    labels = {key: value for key, value in image.labels.items() if key.startswith(build_record.LABEL_PREFIX)}
    for key in sorted({*labels, *expected.labels}):
        if labels.get(key) != expected.labels.get(key):
            yield ImageFault(
                "label_changed", f"the label {key} is {labels.get(key)!r}, not {expected.labels.get(key)!r}."
            )
