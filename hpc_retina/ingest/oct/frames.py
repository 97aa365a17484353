"""What all OCT readers share: their input and output, and stacking B-scans into volumes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import NamedTuple

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import MIN_SIDE
from hpc_retina.ingest.oct.config import Scans
from hpc_retina.ingest.oct.geometry import column_step, pattern_of, raster_step
from hpc_retina.store.volumes import Spacing, Volume

MAX_VOXELS = 10**9
SPACING_TOLERANCE = 0.01
"""Two spacings are the same if they differ by less than this share."""

_PLAUSIBLE_UM = (0.1, 5000)
_PLACEHOLDER_DATES = {date(1970, 1, 1), date(2000, 1, 1)}


@dataclass(frozen=True)
class ScanFile:
    """The input of a reader."""

    name: str
    """Without its folders."""
    data: bytes
    recipe: Scans | None = None
    """What the user has said about the files. None if not even that they are OCT scans."""
    companions: Mapping[str, bytes] = field(default_factory=dict)
    """The files that a header names, by their names in lower case."""


class Reading(NamedTuple):
    """The output of a reader: a volume, and what its header says that must not be stored."""

    volume: Volume
    """Without its id and its row of the set's table."""
    header_patient: str = ""
    """Only its keyed hash may be stored or printed."""
    scan_date: date | None = None
    """Only differences between dates may be stored or printed."""
    pitch: float = 0
    """The distance between columns, in a unit that the volumes of one file share; 0 if unknown."""
    pitch_in_degrees: bool = False


class SkippedSeries(NamedTuple):
    """What a reader yields for a series that it cannot read, in a file that holds others."""

    reason: str


@dataclass(frozen=True)
class Frame:
    """One B-scan, with its spacing, its place on the fundus and the scanner's lines."""

    pixels: np.ndarray
    axial_um: float | None = None
    lateral_um: float | None = None
    path: np.ndarray | None = None
    """(columns, 2): rightwards and downwards on the fundus, in any one unit."""
    circular: bool = False
    lines: Mapping[str, np.ndarray] = field(default_factory=dict)
    path_resolution: float = 0
    """The step to which the file has rounded `path`, in its unit."""


def check_shape(scans: int, rows: int, columns: int) -> None:
    """Refuse a volume that is empty or too large, before its pixels are read."""
    if scans < 1 or min(rows, columns) < MIN_SIDE:
        raise Unusable(f"it holds {scans} B-scans of {rows} x {columns} px")
    if scans * rows * columns > MAX_VOXELS:
        raise Unusable(f"it is over the limit of {MAX_VOXELS // 10**6:,} million voxels")


def micrometres(millimetres: float | None) -> float | None:
    """A header's spacing, or None if it is a placeholder such as 0."""
    value = 1000 * float(millimetres or math.nan)
    return value if _PLAUSIBLE_UM[0] < value < _PLAUSIBLE_UM[1] else None


def header_date(*year_month_day: int | str | None) -> date | None:
    """A header's date, or None if it is invalid or one that anonymisers write in place of it."""
    try:
        day = date(*(int(part or 0) for part in year_month_day))
    except (ValueError, OverflowError):
        return None
    return day if day.year > 1901 and day not in _PLACEHOLDER_DATES else None


def clip_to_image(lines: np.ndarray, rows: int) -> np.ndarray:
    """The lines as float32, with NaN wherever one lies outside the B-scan."""
    return np.where((lines >= 0) & (lines <= rows - 1), lines, np.nan).astype(np.float32)


def plain_volume(bscans: np.ndarray, recipe: Scans | None) -> Volume:
    """A volume of pixels that came without a header, with the pattern that the recipe gives."""
    check_shape(*bscans.shape)
    recipe = recipe or Scans()
    pattern = recipe.scan_pattern or "line"
    if pattern == "volume" and recipe.volume_scans not in (None, len(bscans)):
        pattern = "line"
    if pattern == "volume" and len(bscans) == 1:
        raise Unusable("it is one B-scan, not a volume: pass --by-folder if each folder is one")
    return Volume(id="", pattern=pattern, bscans=bscans)


def with_drawn_lines(
    volume: Volume, first: np.ndarray | None, second: np.ndarray | None, recipe: Scans
) -> Volume:
    """The volume with the lines of one or two graders, which the recipe names."""
    if first is None or not np.isfinite(first).any():
        return volume
    return replace(
        volume,
        boundaries=first,
        second_boundaries=second,
        boundary_names=tuple(recipe.boundaries),
        drawn_by="grader",
    )


def stack_frames(
    frames: Sequence[Frame],
    laterality: str,
    header_patient: str,
    scan_date: date | None,
    between_scans_um: float | None = None,
    line_names: Sequence[str] = (),
) -> Iterator[Reading]:
    """The volumes of one acquisition: its straight B-scans of each size, and each circle."""
    groups: dict[object, list[Frame]] = {}
    for number, frame in enumerate(frames):
        groups.setdefault(number if frame.circular else frame.pixels.shape, []).append(frame)
    for group in groups.values():
        volume = _stack(group, laterality, between_scans_um if len(groups) == 1 else None)
        path = group[0].path
        pitch = volume.spacing.lateral_um or (0 if path is None else column_step(path[None]))
        yield Reading(_with_lines(volume, group, line_names), header_patient, scan_date, pitch)


def _stack(frames: Sequence[Frame], laterality: str, between_um: float | None) -> Volume:
    lateral_um = _common_spacing([frame.lateral_um for frame in frames])
    paths = [frame.path for frame in frames if frame.path is not None]
    positions = np.stack(paths) if len(paths) == len(frames) else None
    if frames[0].circular:
        pattern = "circle"
    elif positions is not None:
        pattern = pattern_of(positions, min(frame.path_resolution for frame in frames))
    else:
        pattern = "volume" if between_um and len(frames) > 1 else "line"
    volume = Volume(
        id="",
        pattern=pattern,  # type: ignore[arg-type]
        bscans=np.stack([frame.pixels for frame in frames]),
        positions=positions,
        laterality=laterality,
    )
    axial_um = _common_spacing([frame.axial_um for frame in frames])
    return with_spacing(volume, Spacing(axial_um, lateral_um, between_um))


def _common_spacing(values: Sequence[float | None]) -> float | None:
    """The spacing that all B-scans share, or None if they differ."""
    known = [value for value in values if value]
    if len(known) < len(values) or max(known) > min(known) * (1 + SPACING_TOLERANCE):
        return None
    return float(np.median(known))


def _with_lines(volume: Volume, frames: Sequence[Frame], names: Sequence[str]) -> Volume:
    absent = np.full(volume.shape[2], np.nan, np.float32)
    lines = {name: np.stack([frame.lines.get(name, absent) for frame in frames]) for name in names}
    drawn = {name: line for name, line in lines.items() if np.isfinite(line).any()}
    if not drawn:
        return volume
    boundaries = np.stack(list(drawn.values()), axis=1)
    return replace(volume, boundaries=boundaries, boundary_names=tuple(drawn), drawn_by="scanner")


def with_spacing(volume: Volume, spacing: Spacing) -> Volume:
    """The volume with this spacing, and with its positions scaled to agree.

    If the distance between a raster's B-scans is not given, the positions supply it.
    """
    axial_um, lateral_um, between_um = spacing
    positions = volume.positions
    is_raster = volume.pattern == "volume" and volume.shape[0] > 1
    if positions is not None:
        positions = positions * ((lateral_um or 1) / column_step(positions))
        step = raster_step(positions) if is_raster else np.zeros(2)
        if lateral_um and (distance := float(np.linalg.norm(step))):
            between_um = between_um or distance
            offsets = np.arange(len(positions))[:, None, None] * step
            positions = positions + offsets * (between_um / distance - 1)
        positions = positions.astype(np.float32)
    spacing = Spacing(axial_um, lateral_um, between_um if is_raster else None)
    return replace(volume, spacing=spacing, positions=positions)


def full_range(pixels: np.ndarray, white: float | None = None) -> np.ndarray:
    """8-bit pixels as they are, and deeper ones scaled to the range of uint16.

    Without `white`, the brightest pixel gives the bit depth, since devices put 8 or 12 bits into
    16 without saying so.
    """
    if pixels.dtype == np.uint8 and white in (None, 255):
        return pixels
    scans = [np.nan_to_num(scan, nan=0, posinf=0, neginf=0).clip(0) for scan in pixels]
    if white is None:
        peak = max(float(scan.max()) for scan in scans)
        integers = pixels.dtype.kind != "f" or not any((scan % 1).any() for scan in scans)
        usual_whites = (1, 255, 4095, 65535) if integers else (1,)
        white = next((usual for usual in usual_whites if peak <= usual), peak)
    dtype = np.uint8 if white == 255 else np.uint16
    gain = np.float32(np.iinfo(dtype).max / white)
    return np.stack([np.rint(scan.clip(max=white) * gain).astype(dtype) for scan in scans])
