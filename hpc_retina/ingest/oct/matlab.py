"""B-scans and boundaries as variables of a MATLAB file."""

import io

import numpy as np
from scipy.io import loadmat, whosmat

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.oct.frames import MAX_VOXELS


def variable(data: bytes, name: str) -> np.ndarray | None:
    """A (rows or boundaries, columns, scans) array as (scans, rows or boundaries, columns)."""
    if data.startswith(b"MATLAB 7.3"):
        raise Unusable("it is a MATLAB 7.3 file: save it again with -v7")
    if not data.startswith(b"MATLAB"):
        raise Unusable("it is not a MATLAB file")
    shape = next((shape for own, shape, _ in whosmat(io.BytesIO(data)) if own == name), None)
    if shape is None:
        return None
    if len(shape) > 3 or np.prod(shape, dtype=float) > MAX_VOXELS:
        raise Unusable(f"its variable {name} is of size {' x '.join(map(str, shape))}")
    values = loadmat(io.BytesIO(data), variable_names=[name])[name]
    if values.dtype.kind not in "uif":
        raise Unusable(f"its variable {name} is not an array of numbers")
    return np.ascontiguousarray(np.moveaxis(np.atleast_3d(values), 2, 0))
