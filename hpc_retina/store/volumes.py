"""OCT volumes and their segmentations: one in memory, a shard of them, and a whole set."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np
import pandas as pd

from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.pictures import captioned, overlay, write_grid
from hpc_retina.store.sets import (
    MANIFEST,
    ImageSet,
    ShardedSet,
    read_manifest,
    take_stock,
    write_manifest,
)
from hpc_retina.store.shards import new_shard, open_shard, read_columns, write_header_patients

Pattern = Literal["line", "volume", "radial", "circle"]
"""`volume` is an even raster; `line` is one straight B-scan, or several that give no map."""
Author = Literal["", "grader", "scanner", "model"]

SEEN_BY_MODEL = "seen_by_model"
VISIT_DAYS = "visit_days"
"""The column of days since the patient's first scan in the set."""

_ARRAYS = ("bscans", "boundaries", "second_boundaries", "positions", "uncertainty")
_PER_SCAN = ("quality_score", "flagged")
_TEXTS = ("pattern", "laterality", "order", "drawn_by")
_PREVIEW_COUNT = 24
_PREVIEW_PX = 256


class Spacing(NamedTuple):
    """Micrometres between rows, columns and B-scans; None where it is unknown."""

    axial_um: float | None = None
    lateral_um: float | None = None
    between_scans_um: float | None = None


@dataclass(frozen=True)
class Volume:
    """The B-scans of one acquisition, in the order and orientation of the source file.

    A straight B-scan is shown as the fundus is: a right eye has its nasal side on the right. A
    Spectralis circle runs temporal, superior, nasal, inferior in either eye.
    """

    id: str
    pattern: Pattern
    bscans: np.ndarray | None = None
    """uint8 or uint16 (scans, rows, columns), as displayed. None in a segmentation."""
    boundaries: np.ndarray | None = None
    """float32 (scans, K, columns): 0-based rows, top down, NaN where absent."""
    boundary_names: tuple[str, ...] = ()
    drawn_by: Author = ""
    second_boundaries: np.ndarray | None = None
    """The same boundaries from a second grader."""
    spacing: Spacing = field(default_factory=Spacing)
    positions: np.ndarray | None = None
    """float32 (scans, columns, 2), if the file gives them: each column's place on the fundus, seen
    from the front, to the right and downwards. In micrometres or, while the lateral spacing is
    unknown, in columns."""
    order: str = ""
    """`superior-first` or `inferior-first` for a raster without positions, and for a circle the
    quadrants in turn, such as `TSNIT`."""
    laterality: str = ""
    """`left`, `right` or empty."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """Its columns in the set: `patient`, `split`, `fingerprint` and labels. Those that `columns`
    adds from the other fields need not be given."""
    rows: int = 0
    """The height of a B-scan, which is kept also where the pixels are not."""

    uncertainty: np.ndarray | None = None
    """float32 (scans, K, columns): each boundary's standard deviation in rows."""
    quality_score: np.ndarray | None = None
    """float32 (scans,): higher is worse."""
    flagged: np.ndarray | None = None
    """bool (scans,): the B-scans whose lines are not to be trusted."""
    flag_reasons: tuple[str, ...] = ()
    """One for each scan of a segmentation, and empty where it is not flagged."""

    def __post_init__(self) -> None:
        if self.bscans is not None:
            object.__setattr__(self, "rows", self.bscans.shape[1])
        expected = (self.shape[0], len(self.boundary_names), self.shape[2])
        for lines in (self.boundaries, self.second_boundaries, self.uncertainty):
            if lines is not None and lines.shape != expected:
                raise ValueError(f"{self.id}: lines of shape {lines.shape}, not {expected}")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Scans, rows and columns."""
        stack = self.bscans if self.bscans is not None else self.boundaries
        assert stack is not None
        return len(stack), self.rows, stack.shape[2]

    @property
    def labelled(self) -> np.ndarray:
        """bool (scans,): which have any point of any boundary."""
        if self.boundaries is None:
            return np.zeros(self.shape[0], bool)
        return np.asarray(np.isfinite(self.boundaries).any(axis=(1, 2)))

    def columns(self) -> dict[str, Any]:
        """Its whole row of the set's table."""
        derived = {name: getattr(self, name) for name in ("laterality", "pattern", "drawn_by")}
        derived |= dict(zip(("scans", "rows", "columns"), self.shape, strict=True))
        derived |= {name: value or math.nan for name, value in self.spacing._asdict().items()}
        derived["labelled_scans"] = int(self.labelled.sum())
        if self.flagged is not None:
            derived["flagged_scans"] = int(self.flagged.sum())
        return {"id": self.id, **self.row, **derived} | {"id": self.id}

    def segmented(
        self,
        boundaries: np.ndarray,
        boundary_names: Sequence[str],
        *,
        uncertainty: np.ndarray,
        quality_score: np.ndarray,
        flag_reasons: Sequence[str],
        seen_by_model: bool,
    ) -> "Volume":
        """What a segmentation holds for this volume. A scan with a reason is flagged.

        `seen_by_model` says that the model was trained or validated on this patient or scan.
        """
        return replace(
            self,
            bscans=None,
            boundaries=boundaries,
            boundary_names=tuple(boundary_names),
            drawn_by="model",
            second_boundaries=None,
            row={**self.row, SEEN_BY_MODEL: bool(seen_by_model)},
            uncertainty=uncertainty,
            quality_score=quality_score,
            flagged=np.array([bool(reason) for reason in flag_reasons]),
            flag_reasons=tuple(flag_reasons),
        )


def group_name(volume_id: str) -> str:
    """The name of a volume's HDF5 group, in which a slash would mean a subgroup."""
    return volume_id.replace("%", "%25").replace("/", "%2F") if "/" in volume_id else volume_id


class VolumeWriter:
    """Appends to a shard, keeping no volume in memory."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self.table: list[dict[str, Any]] = []
        self.skipped: list[tuple[str, str]] = []
        self.header_patients: dict[str, str] = {}
        self.shifted_days: dict[str, int] = {}
        """By id, the day of the scan, shifted by a secret number that is the patient's own."""
        self.flag_counts: dict[str, int] = {}
        """For each OCT flag of `ingest`, how many volumes have the value that it gives."""

    def add(self, volume: Volume) -> None:
        """Write a volume, whose row must hold `patient` and `split`."""
        group = self._file.create_group(group_name(volume.id))
        for name in _ARRAYS:
            if (stack := getattr(volume, name)) is not None:
                pixels = name == "bscans"  # speckle hardly compresses, and training reads it often
                group.create_dataset(
                    name,
                    data=stack if pixels else stack.astype(np.float32),
                    chunks=(1, *stack.shape[1:]),
                    compression=None if pixels else 1,
                )
        if volume.quality_score is not None:
            group["quality_score"] = volume.quality_score.astype(np.float32)
        if volume.flagged is not None:
            group["flagged"] = volume.flagged
            group.create_dataset(
                "flag_reasons", data=volume.flag_reasons, dtype=h5py.string_dtype()
            )
        row = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in volume.columns().items()
        }
        group.attrs.update({name: getattr(volume, name) for name in (*_TEXTS, "rows")})
        group.attrs.update({name: row[name] for name in ("patient", "split")})
        group.attrs["spacing"] = [value or math.nan for value in volume.spacing]
        group.attrs["boundary_names"] = np.array(volume.boundary_names, h5py.string_dtype())
        self.table.append(row)

    def skip(self, source: str, reason: str) -> None:
        """Record a file that could not be stored, for `skipped.csv`."""
        self.skipped.append((source, reason))


@contextmanager
def write_volume_shard(path: Path) -> Iterator[VolumeWriter]:
    """Write a shard of volumes, or of their segmentations, whole or not at all."""
    with new_shard(path) as file:
        writer = VolumeWriter(file)
        yield writer
        file.attrs["table"] = json.dumps(writer.table)
        file.attrs["skipped"] = json.dumps(writer.skipped)
        write_header_patients(file, writer.header_patients)
        for name in ("shifted_days", "flag_counts"):
            if values := getattr(writer, name):
                file.attrs[name] = json.dumps(values)


def read_flag_counts(file: h5py.File) -> dict[str, int]:
    """What `VolumeWriter.flag_counts` held; empty for a shard that records none."""
    return dict(json.loads(file.attrs.get("flag_counts", "{}")))


def _read_volume(group: h5py.Group, row: Mapping[str, Any], scans: slice, pixels: bool) -> Volume:
    wanted = [name for name in (*_ARRAYS, *_PER_SCAN) if name in group]
    if not pixels and "boundaries" in group and "bscans" in group:
        wanted.remove("bscans")
    spacing = (None if math.isnan(value) else float(value) for value in group.attrs["spacing"])
    reasons = group["flag_reasons"].asstr()[scans] if "flag_reasons" in group else ()
    return Volume(
        id=row["id"],
        boundary_names=tuple(group.attrs["boundary_names"]),
        spacing=Spacing(*spacing),
        row=row,
        rows=int(group.attrs["rows"]),
        flag_reasons=tuple(reasons),
        **{name: group.attrs[name] for name in _TEXTS},
        **{name: group[name][scans] for name in wanted},
    )


def _rows(file: h5py.File) -> list[dict[str, Any]]:
    return list(json.loads(file.attrs["table"]))


def _shifted_days(file: h5py.File) -> dict[str, int]:
    return dict(json.loads(file.attrs.get("shifted_days", "{}")))


class VolumeSet(ShardedSet):
    """A set of OCT volumes, or a segmentation of one. `require("volumes")` refuses the latter.

    A position is an index of `table` or `shard_table`.
    """

    kinds = ("volumes", "segmentation")
    noun = "volumes"

    def all_rows(self, shard: int) -> pd.DataFrame:
        with open_shard(self.shards[shard]) as file:
            table = pd.DataFrame(self._rows_with_visits(file))
        table.index += self.shard_start(shard)
        return table

    def _rows_with_visits(self, file: h5py.File) -> list[dict[str, Any]]:
        """A patient's first visit can be in any shard, so the days are counted on reading."""
        rows = _rows(file)
        if first_days := self.manifest.get("first_shifted_days"):
            days = _shifted_days(file)
            for row in rows:
                first = first_days.get(patient_key(row["patient"]), math.nan)
                row[VISIT_DAYS] = float(days.get(row["id"], math.nan) - first)
        return rows

    def volume(self, position: int, *, bscans: bool = True) -> Volume:
        """One volume. With `bscans=False`, one that has boundaries is read without its pixels."""
        with self._group(position) as (group, row):
            return _read_volume(group, row, slice(None), bscans)

    def scan(self, position: int, scan: int, *, bscans: bool = True) -> Volume:
        """One B-scan with everything that belongs to it, as a volume of one."""
        with self._group(position) as (group, row):
            return _read_volume(group, row, slice(scan, scan + 1), bscans)

    def bscan(self, position: int, scan: int) -> np.ndarray:
        """uint8 or uint16 (rows, columns)."""
        with self._group(position) as (group, _):
            return group["bscans"][scan]

    def source(self) -> "VolumeSet | None":
        """The set that this one segments, unless it has been moved. It may have grown since."""
        origin = self.manifest["source"]
        path = Path(os.path.normpath(self.path.resolve() / origin["path"]))
        if not (path / MANIFEST).exists() or read_manifest(path)["kind"] != "volumes":
            return None
        scans = VolumeSet(path)
        return scans if scans.identity_of_first(origin["shards"]) == origin["identity"] else None

    def _open(self, shard: int) -> tuple[h5py.File, list[dict[str, Any]]]:
        file = open_shard(self.shards[shard])
        return file, self._rows_with_visits(file)

    @contextmanager
    def _group(self, position: int) -> Iterator[tuple[h5py.Group, dict[str, Any]]]:
        with self._at(position) as ((file, rows), number):
            yield file[group_name(rows[number]["id"])], dict(rows[number])


def open_any(path: Path, where: Mapping[str, Sequence[str]]) -> ImageSet | VolumeSet:
    """Open a set of photographs or of OCT volumes, whichever it is."""
    return (ImageSet if read_manifest(path)["kind"] == "images" else VolumeSet)(path, where)


def finish_volume_set(
    path: Path,
    shards: Sequence[Path],
    recipe: Mapping[str, Any],
    *,
    source: VolumeSet | None = None,
    notes: Sequence[str] = (),
    skipped: Sequence[Sequence[str]] = (),
    cohort: str = "",
) -> None:
    """Write `skipped.csv`, `preview.png` and, last, `set.json`.

    With `source`, the set that was segmented, it is a segmentation. `notes` are sentences for its
    summary; `skipped` adds (source, reason) rows to those that the shards hold.
    """
    counts, facts = take_stock(path, shards, skipped, "scan")
    facts |= {"scans": 0, "notes": list(notes), "cohort": cohort}
    shown = set(np.linspace(0, sum(counts) - 1, _PREVIEW_COUNT).astype(int))
    places = dict(zip(source.table["id"], source.table.index, strict=True)) if source else {}
    tiles = []
    first_days: dict[str, int] = {}
    for shard, start in zip(shards, np.cumsum([0, *counts]), strict=False):
        with open_shard(shard) as file:
            facts["scans"] += int(sum(read_columns(file).get("scans", ())))
            days = _shifted_days(file)
            for position, row in enumerate(_rows(file), start):
                if (day := days.get(row["id"])) is not None:
                    patient = patient_key(row["patient"])
                    first_days[patient] = min(day, first_days.get(patient, day))
                if position in shown:
                    middle = row["scans"] // 2
                    group = file[group_name(row["id"])]
                    scan = _read_volume(group, row, slice(middle, middle + 1), True)
                    pixels = source.bscan(places[scan.id], middle) if source else group["bscans"]
                    tiles.append(_tile(scan, pixels if source else pixels[middle]))
    write_grid(path / "preview.png", tiles, columns=6)
    if first_days:
        facts["first_shifted_days"] = first_days
    if source:
        facts["source"] = {
            "identity": source.identity,
            "shards": len(source.shards),
            "path": os.path.relpath(source.path.resolve(), path.resolve()),
        }
    write_manifest(path, "segmentation" if source else "volumes", facts, recipe, shards, counts)


def _tile(scan: Volume, pixels: np.ndarray) -> np.ndarray:
    lines = None if scan.boundaries is None else scan.boundaries[0]
    return captioned(overlay(pixels, lines, (_PREVIEW_PX, _PREVIEW_PX)), scan.id, _PREVIEW_PX)
