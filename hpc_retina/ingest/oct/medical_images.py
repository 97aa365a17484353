"""Reading NIfTI with nibabel and MetaImage with SimpleITK: an array, and its voxel size."""

import gzip
import io
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.config import MAX_UM, MIN_UM
from hpc_retina.ingest.oct.frames import (
    MAX_VOXELS,
    Reading,
    ScanFile,
    full_range,
    plain_volume,
    with_spacing,
)
from hpc_retina.store.volumes import Spacing

_NIFTI_UNITS_UM = {"meter": 10**6, "mm": 1000, "micron": 1, "unknown": 1000}
_NIFTI2_HEADER_BYTES = 540
_DATA_FILE_LINE = re.compile(rb"^ElementDataFile\s*=[ \t]*([^\r\n]*)\r?\n?", re.MULTILINE)


@dataclass(frozen=True)
class VoxelImage:
    """A three-dimensional array whose axes are in the file's order, x first."""

    voxels: np.ndarray
    voxel_um: tuple[float | None, ...]
    """Along each axis. None where the file has the placeholder 1."""

    def bscan_axes(self) -> tuple[int, int, int]:
        """Which axes are the B-scans, the rows and the columns. Tools differ in their order.

        Rows are closer than columns, and columns at least as close as B-scans. Without a voxel
        size, the rows are the axis along which the mean brightness varies most.
        """
        shape = self.voxels.shape
        axes = [axis for axis in range(3) if shape[axis] > 1]
        sizes = {axis: size for axis in axes if (size := self.voxel_um[axis])}
        if len(set(sizes.values())) > 1 and len(sizes) == len(axes):
            rows = min(sizes, key=sizes.__getitem__)
            columns, scans = sorted({0, 1, 2} - {rows}, key=lambda axis: sizes.get(axis, np.inf))
        else:
            rows = max(axes, key=self._profile_variance)
            columns, scans = sorted({0, 1, 2} - {rows}, key=lambda axis: -shape[axis])
        return scans, rows, columns

    def _profile_variance(self, axis: int) -> float:
        others = tuple({0, 1, 2} - {axis})
        return float(np.nanvar(self.voxels.mean(axis=others, dtype=np.float32)))

    def as_bscans(self, shape: tuple[int, int, int]) -> np.ndarray:
        """A label image in the order of its volume, which has this shape."""
        if len(set(shape)) == 3 and sorted(shape) == sorted(self.voxels.shape):
            return self.voxels.transpose([self.voxels.shape.index(length) for length in shape])
        return self.voxels.transpose(self.bscan_axes())


def read_nifti(file: ScanFile) -> Iterator[Reading]:
    """The volume in a `.nii` or `.nii.gz` file."""
    yield _reading(load_nifti(file), file)


def read_metaimage(file: ScanFile) -> Iterator[Reading]:
    """The volume in a `.mha` file, or in a `.mhd` header and its pixel file."""
    yield _reading(load_metaimage(file), file)


def _reading(image: VoxelImage, file: ScanFile) -> Reading:
    scans, rows, columns = axes = image.bscan_axes()
    bscans = full_range(np.ascontiguousarray(image.voxels.transpose(axes)))
    if len(np.unique(bscans[len(bscans) // 2])) < 16:
        raise Unusable("it has so few grey values that it is a label image, not a scan")
    sizes = (image.voxel_um[axis] for axis in (rows, columns, scans))
    spacing = Spacing(
        *(
            size if size and MIN_UM <= size <= MAX_UM[name] else None
            for name, size in zip(Spacing._fields, sizes, strict=True)
        )
    )
    if not spacing.axial_um:  # so the others are in some unknown unit too
        spacing = Spacing()
    volume = plain_volume(bscans, file.recipe)
    stated_pattern = file.recipe and file.recipe.scan_pattern
    if spacing.between_scans_um and len(bscans) > 1 and not stated_pattern:
        volume = replace(volume, pattern="volume")
    return Reading(with_spacing(volume, spacing))


def _check_size(shape: Sequence[int]) -> None:
    if len(shape) < 2 or any(length > 1 for length in shape[3:]):
        raise Unusable(f"it is of size {' x '.join(map(str, shape))}, which is not one volume")
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise Unusable(f"it is over the limit of {MAX_VOXELS // 10**6:,} million voxels")


def _voxel_image(voxels: np.ndarray, sizes: Sequence[float], unit_um: float) -> VoxelImage:
    if voxels.dtype.kind not in "uif":
        raise Unusable("its voxels are not grey values")
    voxel_um = [None if size == 1 else float(size) * unit_um for size in (*sizes, 1)[:3]]
    return VoxelImage(voxels.reshape((*voxels.shape, 1)[:3]), tuple(voxel_um))


def load_nifti(file: ScanFile) -> VoxelImage:
    """The array of a NIfTI-1 or NIfTI-2 file, in the order in which it is stored."""
    import nibabel

    packed = io.BytesIO(file.data)
    stream = gzip.GzipFile(fileobj=packed) if file.name.lower().endswith(".gz") else packed
    header = stream.read(_NIFTI2_HEADER_BYTES)
    stream.seek(0)
    for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        if kind.header_class.may_contain_header(header):
            image = kind.from_stream(stream)
            _check_size(image.shape)
            unit_um = _NIFTI_UNITS_UM[image.header.get_xyzt_units()[0]]
            return _voxel_image(np.asarray(image.dataobj), image.header.get_zooms(), unit_um)
    raise Unusable("it is not a NIfTI file")


def load_metaimage(file: ScanFile) -> VoxelImage:
    """The array of a MetaImage, whose spacing is in millimetres."""
    import SimpleITK

    if not (data_file := _DATA_FILE_LINE.search(file.data)):
        raise Unusable("it is not a MetaImage file")
    if data_file[1].strip().upper() == b"LOCAL":
        pixels = file.data[data_file.end() :]
    elif len(file.companions) == 1:
        (pixels,) = file.companions.values()
    else:
        raise Unusable("its pixels are not in one file beside it")
    # SimpleITK reads only from disk. As one file, the header cannot lead it anywhere else.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image.mha")
        path.write_bytes(file.data[: data_file.start()] + b"ElementDataFile = LOCAL\n" + pixels)
        reader = SimpleITK.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        _check_size(reader.GetSize())
        if reader.GetNumberOfComponents() > 1:
            raise Unusable("its voxels are not grey values")
        image = reader.Execute()
    return _voxel_image(SimpleITK.GetArrayFromImage(image).T, image.GetSpacing(), 1000)


LOADERS: dict[str, Callable[[ScanFile], VoxelImage]] = {
    "NIfTI": load_nifti,
    "MetaImage": load_metaimage,
}
"""By the name of the format."""
