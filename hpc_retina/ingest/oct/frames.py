"""What every reader shares: single B-scans with their places, gathered into volumes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import MIN_SIDE
from hpc_retina.ingest.oct.geometry import column_step, pattern_of, raster_step
from hpc_retina.store.volumes import Spacing, Volume

MAX_VOXELS = 10**9
_SAME_SPACING = 0.01
_PLAUSIBLE_UM = (0.1, 5000)


class Reading(NamedTuple):
    volume: Volume
    """Without its id and columns."""
    header_patient: str = ""
    """Never to be stored or printed as it is."""
    pitch: float = 0
    """Between columns, in a unit that the volumes of one file share; 0 if unknown."""


@dataclass(frozen=True)
class Frame:
    pixels: np.ndarray
    axial_um: float | None = None
    lateral_um: float | None = None
    path: np.ndarray | None = None
    """(columns, 2): rightwards and downwards on the fundus, in any one unit."""
    circular: bool = False
    lines: Mapping[str, np.ndarray] = field(default_factory=dict)


def check_shape(scans: int, rows: int, columns: int) -> None:
    if scans < 1 or min(rows, columns) < MIN_SIDE:
        raise Unusable(f"it holds {scans} B-scans of {rows} x {columns} px")
    if scans * rows * columns > MAX_VOXELS:
        raise Unusable(f"it is over the limit of {MAX_VOXELS // 10**6:,} million voxels")


def micrometres(millimetres: float | None) -> float | None:
    """A header's spacing, unless it is a placeholder such as 0."""
    value = 1000 * float(millimetres or math.nan)
    return value if _PLAUSIBLE_UM[0] < value < _PLAUSIBLE_UM[1] else None


def within(lines: np.ndarray, rows: int) -> np.ndarray:
    """float32, and NaN wherever a line is outside the B-scan."""
    return np.where((lines >= 0) & (lines <= rows - 1), lines, np.nan).astype(np.float32)


def gather(
    frames: Sequence[Frame],
    laterality: str,
    header_patient: str,
    between_scans_um: float | None = None,
    line_names: Sequence[str] = (),
) -> Iterator[Reading]:
    """One acquisition's straight B-scans of each size as a volume, and each circle as another."""
    groups: dict[object, list[Frame]] = {}
    for number, frame in enumerate(frames):
        groups.setdefault(number if frame.circular else frame.pixels.shape, []).append(frame)
    for group in groups.values():
        volume = _stack(group, laterality, between_scans_um if len(groups) == 1 else None)
        path = group[0].path
        pitch = volume.spacing.lateral_um or (0 if path is None else column_step(path[None]))
        yield Reading(_with_lines(volume, group, line_names), header_patient, pitch)


def _stack(frames: Sequence[Frame], laterality: str, between_um: float | None) -> Volume:
    lateral_um = _common([frame.lateral_um for frame in frames])
    paths = [frame.path for frame in frames if frame.path is not None]
    positions = np.stack(paths) if len(paths) == len(frames) else None
    if frames[0].circular:
        pattern = "circle"
    elif positions is not None:
        pattern = pattern_of(positions)
    else:
        pattern = "volume" if between_um and len(frames) > 1 else "line"
    volume = Volume(
        id="",
        pattern=pattern,  # type: ignore[arg-type]
        bscans=np.stack([frame.pixels for frame in frames]),
        positions=positions,
        laterality=laterality,
    )
    axial_um = _common([frame.axial_um for frame in frames])
    return with_spacing(volume, Spacing(axial_um, lateral_um, between_um))


def _common(values: Sequence[float | None]) -> float | None:
    """B-scans that differ in a spacing have none in common."""
    known = [value for value in values if value]
    if len(known) < len(values) or max(known) > min(known) * (1 + _SAME_SPACING):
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
    """Its positions are scaled to agree, and they supply a raster's unstated distance."""
    axial_um, lateral_um, between_um = spacing
    positions, raster = volume.positions, volume.pattern == "volume" and volume.shape[0] > 1
    if positions is not None:
        positions = positions * ((lateral_um or 1) / column_step(positions))
        step = raster_step(positions) if raster else np.zeros(2)
        if lateral_um and (distance := float(np.linalg.norm(step))):
            between_um = between_um or distance
            offsets = np.arange(len(positions))[:, None, None] * step
            positions = positions + offsets * (between_um / distance - 1)
        positions = positions.astype(np.float32)
    spacing = Spacing(axial_um, lateral_um, between_um if raster else None)
    return replace(volume, spacing=spacing, positions=positions)


def full_range(pixels: np.ndarray, white: float | None = None) -> np.ndarray:
    """uint8 as it is, and anything deeper as uint16. Unless told, the brightest pixel gives the
    depth, since devices put 8 or 12 bits into 16 without saying so."""
    if pixels.dtype == np.uint8 and white in (None, 255):
        return pixels
    scans = [np.nan_to_num(scan, nan=0, posinf=0, neginf=0).clip(0) for scan in pixels]
    if white is None:
        peak = max(float(scan.max()) for scan in scans)
        whole = pixels.dtype.kind != "f" or not any((scan % 1).any() for scan in scans)
        tops = (1, 255, 4095, 65535) if whole else (1,)  # fractions, such as decibels, have none
        white = next((top for top in tops if peak <= top), peak)
    kind = np.uint8 if white == 255 else np.uint16
    gain = np.float32(np.iinfo(kind).max / white)
    return np.stack([np.rint(scan.clip(max=white) * gain).astype(kind) for scan in scans])
