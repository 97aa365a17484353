"""The files that `export` writes for an OCT volume: B-scans, boundaries and layer masks."""

import io
from collections.abc import Iterator

import numpy as np
import pandas as pd
from isal import igzip
from PIL import Image

from hpc_retina.store.bscans import layer_mask
from hpc_retina.store.tables import csv_text
from hpc_retina.store.volumes import Spacing, Volume

BOUNDARIES_FOLDER = "boundaries"
LABELS_FOLDER = "labels"


def volume_files(
    volume: Volume, name: str, masks: bool, nifti: bool
) -> Iterator[tuple[str, bytes]]:
    """Each file's relative path and content. `name` is the volume's id as a safe path.

    With `nifti`, the B-scans and the layers are one NIfTI file each, in place of PNG files.
    """
    if volume.bscans is not None and nifti:
        yield f"volumes/{name}.nii.gz", _nifti(volume.bscans, volume.spacing)
    elif volume.bscans is not None:
        for scan, pixels in enumerate(volume.bscans):
            yield f"bscans/{name}/{scan:04}.png", _png(pixels)
    if volume.boundaries is None:
        return
    yield f"{BOUNDARIES_FOLDER}/{name}.csv", csv_text(_boundary_table(volume)).encode()
    if nifti:
        labels = np.stack([layer_mask(lines, volume.rows) for lines in volume.boundaries])
        yield f"{LABELS_FOLDER}/{name}.nii.gz", _nifti(labels, volume.spacing)
    if masks:
        for scan in np.flatnonzero(volume.labelled).tolist():
            mask = layer_mask(volume.boundaries[scan], volume.rows)
            yield f"masks/{name}/{scan:04}.png", _png(mask)


def file_columns(
    table: pd.DataFrame, names: pd.Series, has_bscans: bool, nifti: bool
) -> dict[str, pd.Series]:
    """The columns of `volumes.csv` that say where each volume's files are."""
    has_lines = table["drawn_by"] != ""
    columns = {}
    if has_bscans and nifti:
        columns["volume_file"] = "volumes/" + names + ".nii.gz"
    elif has_bscans:
        columns["bscans_folder"] = "bscans/" + names
    columns["boundaries_file"] = (f"{BOUNDARIES_FOLDER}/" + names + ".csv").where(has_lines, "")
    if nifti:
        columns["labels_file"] = (f"{LABELS_FOLDER}/" + names + ".nii.gz").where(has_lines, "")
    return columns


def _boundary_table(volume: Volume) -> pd.DataFrame:
    """A row for each column of each B-scan that has lines or a flag."""
    listed = volume.labelled if volume.flagged is None else volume.labelled | volume.flagged
    scans, columns = np.nonzero(np.repeat(listed[:, None], volume.shape[2], axis=1))
    table = {"scan": scans, "column": columns}
    if volume.flagged is not None:
        table["flagged"] = volume.flagged[scans]
    stacks = {
        "": volume.boundaries,
        " (second grader)": volume.second_boundaries,
        " (SD)": volume.uncertainty,
    }
    for ending, stack in stacks.items():
        for k, name in enumerate(volume.boundary_names):
            if stack is not None:
                table[name + ending] = stack[scans, k, columns].astype(float).round(3)
    return pd.DataFrame(table)


def _nifti(voxels: np.ndarray, spacing: Spacing) -> bytes:
    """Columns are x, rows are y and B-scans are z, so a viewer's axial view shows a B-scan upright.

    A voxel size that is unknown is written as 1. So are both within a B-scan if either is unknown,
    or a viewer would squash it flat.
    """
    import nibabel

    axial_um, lateral_um, between_um = spacing
    sizes_mm = [1.0, 1.0, 1.0]
    if axial_um and lateral_um:
        sizes_mm = [lateral_um / 1000, axial_um / 1000, between_um / 1000 if between_um else 1.0]
    affine = np.diag([-sizes_mm[0], -sizes_mm[1], sizes_mm[2], 1])
    image = nibabel.Nifti1Image(voxels.T, affine)
    image.set_qform(affine, code="scanner")
    image.set_sform(affine, code="scanner")
    image.header.set_xyzt_units("mm" if axial_um and lateral_um else "unknown")
    return igzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
