"""Choosing the reader for a listed file, and adding what its recipe and label tables know."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.catalogue import Item
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct import matlab, pictures
from hpc_retina.ingest.oct.config import LAYERS, SECOND_LAYERS, Scans
from hpc_retina.ingest.oct.frames import Reading, check_shape, full_range, with_spacing, within
from hpc_retina.ingest.oct.geometry import order_of
from hpc_retina.ingest.oct.heidelberg import read_vol
from hpc_retina.ingest.sources import Entry, Reader
from hpc_retina.store.bscans import from_raw
from hpc_retina.store.volumes import Spacing, Volume

_SAMPLE, _SCAN_SHARE = 12, 0.25
_SAME_PITCH = 0.01
_DAMAGED = "it is damaged or cut short"
"""With no library's words added, as they can quote a header."""

Read = Callable[[Entry], bytes]
Skip = Callable[[str, str], None]


def mostly_scans(entries: Sequence[Entry]) -> bool:
    """Whether a quarter or more are OCT: exports often bring pictures of the fundus along."""
    vendors = sum(entry.suffix in ("vol", "e2e") for entry in entries)
    unsure = [entry for entry in entries if entry.suffix in ("", "dcm", "dicom", "tif", "tiff")]
    # Not at even steps, which could fall on every export's picture of the fundus.
    sample = [unsure[i] for i in np.random.default_rng(0).permutation(len(unsure))[:_SAMPLE]]
    with closing(Reader()) as reader:
        found = sum(_is_scan(data) for _, data in reader.in_order(sample))
    scans = vendors + len(unsure) * found / max(len(sample), 1)
    return scans > 0 and scans >= _SCAN_SHARE * sum(entry.suffix != "mat" for entry in entries)


def _is_scan(data: bytes | Unusable) -> bool:
    if isinstance(data, bytes):
        with suppress(Unusable), decoding_errors():
            if data[128:132] != b"DICM":
                return pictures.is_stack(data)
            from hpc_retina.ingest.oct.dicom import is_oct

            return is_oct(data)
    return False


def read_item(item: Item, recipe: Scans | None, read: Read, skip: Skip) -> list[Reading]:
    """The volumes of one file or folder. Without a `recipe`, single pictures are not scans."""
    said = recipe or Scans()
    if item.pages:
        readings = [Reading(_folder(item, said, read, skip))]
    else:
        data = read(item.entry)
        with decoding_errors(_DAMAGED):
            readings = list(_read_file(item.entry.suffix, data, recipe))
        if item.masks:
            drawn = _drawn(readings[0].volume, [item], said, read, skip)
            readings[0] = readings[0]._replace(volume=drawn)
    readings = [
        one._replace(volume=_completed(one.volume, spacing, said, item.labels))
        for one, spacing in zip(readings, _spacings(readings, said, item.labels), strict=True)
    ]
    if item.pages:
        _check_numbering([page.entry.stem for page in item.pages], readings[0].volume.pattern)
    return readings


def _read_file(suffix: str, data: bytes, recipe: Scans | None) -> Iterator[Reading]:
    if not data:
        raise Unusable("the file is empty")
    # These two libraries take a while to import.
    if suffix == "e2e":
        from hpc_retina.ingest.oct.e2e import read_e2e

        yield from read_e2e(data)
    elif suffix in ("", "dcm", "dicom"):
        from hpc_retina.ingest.oct.dicom import read_dicom

        if data[128:132] != b"DICM":
            raise Unusable("it is not a DICOM file")
        yield from read_dicom(data)
    elif suffix == "vol":
        yield from read_vol(data)
    elif suffix == "mat":
        yield Reading(_matlab(data, recipe or Scans()))
    else:
        bscans = [pictures.grey(page) for page in pictures.pages(data)]
        if len(bscans) == 1 and recipe is None:
            raise Unusable("it is a single picture: pass --modality oct if it is a B-scan")
        yield Reading(_plain(_stacked(bscans), recipe or Scans()))


def _stacked(bscans: Sequence[np.ndarray]) -> np.ndarray:
    if len({(bscan.shape, bscan.dtype) for bscan in bscans}) > 1:
        raise Unusable("its B-scans differ in size or depth")
    return full_range(np.stack(bscans))


def _plain(bscans: np.ndarray, recipe: Scans) -> Volume:
    """Pixels without a header: their pattern is what the recipe says."""
    check_shape(*bscans.shape)
    pattern = recipe.scan_pattern or "line"
    if pattern == "volume" and recipe.volume_scans not in (None, len(bscans)):
        pattern = "line"
    if pattern == "volume" and len(bscans) == 1:
        raise Unusable("one B-scan is no volume: pass --by-folder if each folder holds one")
    return Volume(id="", pattern=pattern, bscans=bscans)


def _folder(item: Item, recipe: Scans, read: Read, skip: Skip) -> Volume:
    bscans = []
    for page in item.pages:
        name = page.entry.name.rpartition("/")[2]
        try:
            data = read(page.entry)
            with decoding_errors(_DAMAGED):
                found = [pictures.grey(one) for one in pictures.pages(data)]
        except Unusable as reason:
            raise Unusable(f"its B-scan {name} is unusable: {reason}") from None
        if len(found) > 1:
            raise Unusable(f"{name} is itself a stack of B-scans: leave out --by-folder")
        bscans += found
        check_shape(len(item.pages), *found[0].shape)
    volume = _plain(_stacked(bscans), recipe)
    return _drawn(volume, item.pages, recipe, read, skip)


def _check_numbering(stems: Sequence[str], pattern: str) -> None:
    """A missing, repeated or misplaced B-scan would shift the others of a raster."""
    numbers = [[float(number) for number in re.findall(r"\d+", stem)] for stem in stems]
    counters = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    alike = len({re.sub(r"\d+", "0", stem.casefold()) for stem in stems}) == 1
    steps = np.diff(counters[0]) if alike and counters else np.zeros(1)
    if pattern == "volume" and not steps.all():
        raise Unusable(
            "the names of its pictures do not give their order: number them, as in scan1 and "
            "scan2, and move any others away"
        )
    if (pattern == "volume" or len(counters) == 1) and steps.max() > steps.min() > 0:
        raise Unusable(f"a B-scan is missing after {stems[int(steps.argmax())]}")


def _matlab(data: bytes, recipe: Scans) -> Volume:
    if not (names := recipe.mat):
        raise Unusable("a MATLAB file needs a recipe that names its variables: see --dataset")
    if (values := matlab.variable(data, names.bscans)) is None:
        raise Unusable(f"it has no variable {names.bscans}")
    volume = _plain(from_raw(values) if names.raw else full_range(values), recipe)
    first, second = (
        _matlab_lines(data, name, volume.shape, recipe) if name else None
        for name in (names.lines, names.second_lines)
    )
    return _with_lines(volume, first, second, recipe)


def _matlab_lines(
    data: bytes, name: str, shape: tuple[int, int, int], recipe: Scans
) -> np.ndarray | None:
    assert recipe.mat
    if (lines := matlab.variable(data, name)) is None:
        return None
    if lines.shape != (shape[0], len(recipe.boundaries), shape[2]):
        raise Unusable(
            f"its variable {name} is not of size {len(recipe.boundaries)} x {shape[2]} x "
            f"{shape[0]}, for the recipe's boundaries and the B-scans' columns and number"
        )
    return within(lines.astype(np.float32) - recipe.mat.first_row, shape[1])


def _drawn(volume: Volume, owners: Sequence[Item], recipe: Scans, read: Read, skip: Skip) -> Volume:
    """With the boundaries from the masks of `owners`, which share its B-scans equally."""
    scans, rows, columns = volume.shape
    shape = (scans // len(owners), rows, columns)
    graders: dict[str, np.ndarray] = {}
    for number, owner in enumerate(owners):
        for grader, entry in owner.masks.items():
            try:
                data = read(entry)
                with decoding_errors(_DAMAGED):
                    lines = _mask_lines(entry, data, shape, recipe)
            except Unusable as reason:
                skip(entry.name, str(reason))
                continue
            blank = np.full((scans, len(recipe.boundaries), columns), np.nan, np.float32)
            graders.setdefault(grader, blank)[number * shape[0] : (number + 1) * shape[0]] = lines
    return _with_lines(volume, graders.get(LAYERS), graders.get(SECOND_LAYERS), recipe)


def _mask_lines(
    entry: Entry, data: bytes, shape: tuple[int, int, int], recipe: Scans
) -> np.ndarray:
    if entry.suffix == "mat" and recipe.mat and recipe.mat.lines:
        if (lines := _matlab_lines(data, recipe.mat.lines, shape, recipe)) is None:
            raise Unusable(f"it has no variable {recipe.mat.lines}")
        return lines
    if not recipe.regions:
        raise Unusable("the recipe lists no regions for this mask")
    pages = list(pictures.pages(data))
    if len(pages) != shape[0] or any(page.size != (shape[2], shape[1]) for page in pages):
        raise Unusable("the mask does not have the size of its scan")
    return np.stack([pictures.mask_boundaries(p, recipe.regions, recipe.ignored) for p in pages])


def _with_lines(
    volume: Volume, first: np.ndarray | None, second: np.ndarray | None, recipe: Scans
) -> Volume:
    if first is None or not np.isfinite(first).any():
        return volume
    return replace(
        volume,
        boundaries=first,
        second_boundaries=second,
        boundary_names=tuple(recipe.boundaries),
        drawn_by="grader",
    )


def _spacings(
    readings: Sequence[Reading], recipe: Scans, labels: Mapping[str, Any]
) -> Iterator[Spacing]:
    """A table's spacing, which is one eye's own, corrects the file's. A recipe only fills gaps.

    Both describe the file's rasters, or else its straight scans. The others are in proportion.
    """
    rasters = [one for one in readings if one.volume.pattern == "volume"]
    meant = rasters or [one for one in readings if one.volume.pattern != "circle"] or readings
    agreed = all(math.isclose(one.pitch, meant[0].pitch, rel_tol=_SAME_PITCH) for one in meant)
    listed = Spacing(*(labels[n] if labels.get(n, 0) > 0 else None for n in Spacing._fields))
    if len({one.volume.shape for one in rasters}) > 1:
        listed = listed._replace(between_scans_um=None)
    for volume, _, pitch in readings:
        scale = pitch / meant[0].pitch if meant[0].pitch else float(not pitch)
        listed_um, given_um = (agreed * scale * (one.lateral_um or 0) for one in (listed, recipe))
        axial_um, lateral_um, between_um = volume.spacing
        if listed_um and lateral_um and between_um:
            between_um *= listed_um / lateral_um
        if volume.positions is None:  # or they give the distance
            between_um = between_um or recipe.between_scans_um
        yield Spacing(
            listed.axial_um or axial_um or recipe.axial_um,
            listed_um or lateral_um or given_um or None,
            listed.between_scans_um or between_um,
        )


def _completed(
    volume: Volume, spacing: Spacing, recipe: Scans, labels: Mapping[str, Any]
) -> Volume:
    if volume.positions is None and volume.pattern == "line":
        even = spacing.between_scans_um and recipe.volume_scans in (None, volume.shape[0])
        if recipe.scan_pattern in ("circle", "radial"):
            volume = replace(volume, pattern=recipe.scan_pattern)
        elif even and volume.shape[0] > 1 and recipe.scan_pattern != "line":
            volume = replace(volume, pattern="volume")
    volume = replace(volume, laterality=volume.laterality or str(labels.get("laterality", "")))
    order = volume.order or recipe.scan_order or ""
    if volume.positions is not None:
        order = order_of(volume) if volume.pattern == "circle" else ""
    elif volume.pattern != ("circle" if order.isupper() else "volume"):
        order = ""
    return with_spacing(replace(volume, order=order), spacing)
