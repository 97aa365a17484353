"""Bringing back boundaries that were exported and then corrected by hand.

An edit is any point in which an exported file now differs from the set. So a whole export can be
given back, and what was not touched keeps its sub-pixel precision.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from hpc_retina.config.base import plain_name
from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.export_table import ExportTable, safe_name
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct.export import BOUNDARIES_FOLDER, LABELS_FOLDER
from hpc_retina.ingest.oct.frames import ScanFile
from hpc_retina.ingest.oct.layer_masks import mask_boundaries
from hpc_retina.ingest.oct.medical_images import load_nifti
from hpc_retina.ingest.sheets import Sheet, check_table_size, read_sheets
from hpc_retina.ingest.sources import TABLE_SUFFIXES, fold, split_suffix
from hpc_retina.store.atomic import checksum
from hpc_retina.store.bscans import layer_mask
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import EXPORT
from hpc_retina.store.volumes import Volume, VolumeSet

MIN_EDIT_PX = 0.06
"""A smaller difference is rounding: a spreadsheet may save only the decimals that it shows."""

_SUFFIXES = {BOUNDARIES_FOLDER: TABLE_SUFFIXES, LABELS_FOLDER: {"nii", "nii.gz"}}
_BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class EditedFiles:
    """The boundary tables and label images in the folder of an export."""

    folder: Path
    checksums: Mapping[str, str]
    """By relative path."""

    @classmethod
    def find(cls, folder: Path) -> "EditedFiles":
        """List the files. It is an error if there is none."""
        checksums = {
            path.relative_to(folder).as_posix(): checksum(path)
            for subfolder, suffixes in _SUFFIXES.items()
            for path in sorted((folder / subfolder).rglob("*"))
            if split_suffix(path.name)[1] in suffixes and not path.name.startswith((".", "~$"))
        }
        if not checksums:
            raise UserError(
                f"--edits: {folder} has no table in {BOUNDARIES_FOLDER}/ and no NIfTI file in "
                f"{LABELS_FOLDER}/.\nGive the folder that `hpc-retina export` wrote."
            )
        return cls(folder, checksums)

    def require_export_of(self, volumes: VolumeSet) -> None:
        """Refuse another set's export, in which every line would pass for an edit."""
        if not (self.folder / EXPORT).is_file():
            return
        exported = read_versioned(self.folder / EXPORT, "export")["recipe"]["inputs"]["set"]
        # Files may have been appended to the set since.
        if exported not in map(volumes.identity_of_first, range(len(volumes.shards), 0, -1)):
            raise UserError(
                f"{self.folder} is not an export of {volumes.path}.\n"
                "Assess the set that was exported."
            )

    def by_volume(self, volumes: VolumeSet) -> dict[str, list[Path]]:
        """The files of each volume that has any."""
        # An export can replace folders or whole names with codes.
        tables = [ExportTable(volumes, (), hide_names) for hide_names in (False, True)]
        id_of = {
            fold(safe_name(name)): volume_id
            for volume_id in volumes.table["id"]
            for name in (volume_id, *(table.exported_id(volume_id) for table in tables))
        }
        files = defaultdict(list)
        for relative in self.checksums:
            name = fold(split_suffix(relative.partition("/")[2])[0])
            if name not in id_of:
                raise UserError(
                    f"{self.folder / relative} is not named after a volume of the set.\n"
                    "Give it the name that it was exported with, or move it away."
                )
            files[id_of[name]].append(self.folder / relative)
        return dict(files)


def apply_edits(volume: Volume, files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The volume's boundaries with the edits in these files, and which B-scans they changed."""
    if volume.boundaries is None:
        raise UserError(f"{files[0]}: {volume.id} has no boundaries to edit. Move the file away.")
    boundaries = volume.boundaries.copy()
    edited = np.zeros(boundaries.shape, bool)
    for path in files:
        if split_suffix(path.name)[1] in TABLE_SUFFIXES:
            lines = _lines_from_table(path, volume)
        else:
            lines = _lines_from_labels(path, volume)
        changed = _differ(lines, volume.boundaries)
        if (conflicts := changed & edited & _differ(lines, boundaries)).any():
            scan, k, column = np.argwhere(conflicts)[0]
            raise UserError(
                f"{path} and another file both edit {volume.boundary_names[k]} in scan {scan}, "
                f"column {column} of {volume.id}. Keep one of them."
            )
        boundaries[changed] = lines[changed]
        edited |= changed
    return boundaries, np.asarray(edited.any(axis=(1, 2)))


def _differ(lines: np.ndarray, others: np.ndarray) -> np.ndarray:
    return ~np.isclose(lines, others, rtol=0, atol=MIN_EDIT_PX, equal_nan=True)


def _lines_from_table(path: Path, volume: Volume) -> np.ndarray:
    """An empty cell removes a point. A row or a column that is left out changes nothing."""
    assert volume.boundaries is not None
    scans, rows, columns = volume.shape
    names = [plain_name(name) for name in volume.boundary_names]

    def known_headings(headings: Sequence[str]) -> int:
        return len(set(names) & set(headings)) if {"scan", "column"} <= set(headings) else 0

    check_table_size(path.name, path.stat().st_size)
    if not (sheets := read_sheets(str(path), path.read_bytes(), known_headings)):
        raise UserError(
            f"{path} has no header row with scan, column and a boundary such as "
            f"{volume.boundary_names[0]}. Keep the header that it was exported with."
        )
    lines = volume.boundaries.copy()
    for sheet in sheets:
        _check_layout(sheet, names)
        scan = _numbers(sheet, "scan", scans - 1, is_index=True).astype(int)
        column = _numbers(sheet, "column", columns - 1, is_index=True).astype(int)
        for k, name in enumerate(names):
            if name in sheet.headings:
                values = _numbers(sheet, name, rows)
                lines[scan, k, column] = values
                if (repeated := np.flatnonzero(_differ(lines[scan, k, column], values))).size:
                    raise UserError(
                        f"{sheet.name}, row {sheet.rows[repeated[0]][0]}: a later row gives this "
                        "scan and column other values. Keep one."
                    )
    return lines


def _check_layout(sheet: Sheet, names: Sequence[str]) -> None:
    """Refuse what would make an edit go unnoticed: a renamed boundary, or shifted cells."""
    exported = {"", "scan", "column", "flagged"}
    exported |= {name + ending for name in names for ending in ("", "_sd", "_second_grader")}
    missing = [name for name in names if name not in sheet.headings]
    unknown = [heading for heading in sheet.headings if heading not in exported]
    if missing and unknown:
        raise UserError(
            f"{sheet.name} has a column {unknown[0]}, and none for the boundary {missing[0]}.\n"
            "Keep the headings that it was exported with."
        )
    for number, cells in sheet.rows:
        if any(cells[len(sheet.headings) :]):
            raise UserError(
                f"{sheet.name}, row {number} has more cells than the header. Check its separators."
            )


def _numbers(sheet: Sheet, heading: str, maximum: int, is_index: bool = False) -> np.ndarray:
    """A column of numbers from 0 to `maximum`, with NaN for a blank unless it is an index."""
    cells = pd.Series(sheet.column(sheet.headings.index(heading)), dtype=str)
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").to_numpy(float)
    if is_index:
        valid = (values >= 0) & (values <= maximum) & (values == np.floor(values))
    else:  # a model's line can end up to a pixel outside the image
        valid = (values >= -1) & (values <= maximum) | cells.str.lower().isin(_BLANKS).to_numpy()
    if not valid.all():
        index = int(valid.argmin())
        raise UserError(
            f"{sheet.name}, row {sheet.rows[index][0]}: {heading} is {cells[index]!r}.\n"
            f"Write a {'whole ' if is_index else ''}number from 0 to {maximum}."
        )
    return values


def _lines_from_labels(path: Path, volume: Volume) -> np.ndarray:
    """Labels are whole pixels, so only the boundaries that painting has moved are taken."""
    assert volume.boundaries is not None
    try:
        with decoding_errors("it is damaged or cut short"):
            labels = load_nifti(ScanFile(path.name, path.read_bytes())).as_bscans(volume.shape)
    except Unusable as reason:
        raise UserError(f"{path}: {reason}. Save it again.") from None
    layers = list(range(1, len(volume.boundary_names)))
    if labels.shape != volume.shape or not np.isin(labels, [0, *layers]).all():
        raise UserError(
            f"{path} must have the size of {volume.id}, and only the labels 0 to {len(layers)}.\n"
            "Edit the exported file without cropping or resampling it."
        )
    lines = volume.boundaries.copy()
    for scan, painted in enumerate(labels.astype(np.uint8)):
        exported = layer_mask(lines[scan], volume.rows)
        if not np.array_equal(exported, painted):
            before, after = (
                mask_boundaries(Image.fromarray(mask), layers, ()) for mask in (exported, painted)
            )
            lines[scan] = np.where(_differ(before, after), after, lines[scan])
    return lines
