"""Reading B-scans and boundaries from the variables of a MATLAB file that a recipe names."""

import io
from collections.abc import Iterator, Sequence

import h5py
import numpy as np
from scipy.io import loadmat, whosmat

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.config import Scans
from hpc_retina.ingest.oct.frames import (
    MAX_VOXELS,
    Reading,
    ScanFile,
    clip_to_image,
    full_range,
    plain_volume,
    with_drawn_lines,
)
from hpc_retina.store.bscans import from_raw


def read_matlab(file: ScanFile) -> Iterator[Reading]:
    """The file's one volume, with the lines of up to two graders."""
    recipe = file.recipe
    if not (recipe and recipe.mat):
        raise Unusable("a MATLAB file needs a recipe that names its variables: see --dataset")
    if (values := _variable(file.data, recipe.mat.bscans)) is None:
        raise Unusable(f"it has no variable {recipe.mat.bscans}")
    volume = plain_volume(from_raw(values) if recipe.mat.raw else full_range(values), recipe)
    first, second = (
        read_lines(file.data, name, volume.shape, recipe) if name else None
        for name in (recipe.mat.lines, recipe.mat.second_lines)
    )
    yield Reading(with_drawn_lines(volume, first, second, recipe))


def read_lines(
    data: bytes, name: str, shape: tuple[int, int, int], recipe: Scans
) -> np.ndarray | None:
    """The variable `name` as the boundaries of a volume of this shape; None if it is missing."""
    assert recipe.mat
    if (lines := _variable(data, name)) is None:
        return None
    if lines.shape != (shape[0], len(recipe.boundaries), shape[2]):
        raise Unusable(
            f"its variable {name} is not of size {len(recipe.boundaries)} x {shape[2]} x "
            f"{shape[0]} (the recipe's boundaries x columns x B-scans)"
        )
    return clip_to_image(lines.astype(np.float32) - recipe.mat.first_row, shape[1])


def _variable(data: bytes, name: str) -> np.ndarray | None:
    """A (rows or boundaries, columns, scans) array as (scans, rows or boundaries, columns)."""
    if not data.startswith(b"MATLAB"):
        raise Unusable("it is not a MATLAB file")
    values = _from_hdf5(data, name) if data.startswith(b"MATLAB 7.3") else _from_v7(data, name)
    if values is None:
        return None
    if values.dtype.kind not in "uif":
        raise Unusable(f"its variable {name} is not an array of numbers")
    return np.ascontiguousarray(np.moveaxis(np.atleast_3d(values), 2, 0))


def _from_v7(data: bytes, name: str) -> np.ndarray | None:
    shapes = {variable: shape for variable, shape, _ in whosmat(io.BytesIO(data))}
    if name not in shapes:
        return None
    _check_size(name, shapes[name])
    return np.asarray(loadmat(io.BytesIO(data), variable_names=[name])[name])


def _from_hdf5(data: bytes, name: str) -> np.ndarray | None:
    """A file of version 7.3 is HDF5, with the axes of each array reversed."""
    with h5py.File(io.BytesIO(data)) as file:
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            return None
        variable = file[name]
        if not isinstance(variable, h5py.Dataset) or variable.external or variable.is_virtual:
            raise Unusable(f"its variable {name} is not an array of numbers")
        _check_size(name, variable.shape[::-1])
        return np.asarray(variable).T


def _check_size(name: str, shape: Sequence[int]) -> None:
    if len(shape) > 3 or np.prod(shape, dtype=float) > MAX_VOXELS:
        raise Unusable(f"its variable {name} is of size {' x '.join(map(str, shape))}")
