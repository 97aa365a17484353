"""Reading `model2D.mat`, the model for circular scans that Rathke, Schmidt and Schnörr released."""

import math
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io, sparse

from hpc_retina.errors import UserError
from hpc_retina.store.bscans import intensities
from hpc_retina.tasks.oct_layers.framing import Geometry
from hpc_retina.tasks.oct_layers.model import PatchSegmenter
from hpc_retina.tasks.oct_layers.patches import COMPONENTS, SIDE, Patches
from hpc_retina.tasks.oct_layers.shape_prior import Prior

# The file holds neither. The spacing is that of its authors' example, a Spectralis circle.
_BOUNDARIES = (
    "ILM",
    "NFL/GCL",
    "IPL/INL",
    "INL/OPL",
    "OPL/ONL",
    "ISM/ISE",
    "ISE/OS",
    "OS/RPE",
    "BM",
)
_GEOMETRY = Geometry("circular", 496, 768, 3.872, 14.24)
_COLUMN_STEP, _COUPLING = 2, 0.1
# Nor does it hold scans to calibrate on. These are wide limits around two healthy circles.
_USUAL = {"data": [math.log(1.2), 0.25], "stretch": [math.log(1.8), 0.25]}


class _Published(PatchSegmenter):
    """The authors' own model, which takes other grey values than ours."""

    def grey(self, bscan: np.ndarray) -> np.ndarray:
        """It was fitted to fourth roots as they come from the scanner."""
        return intensities(bscan)


def load_published(path: Path) -> PatchSegmenter:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path of the model.")
    try:
        return _build(io.loadmat(path, simplify_cells=True)["model"])
    except (
        io.matlab.MatReadError,
        zlib.error,
        OSError,
        LookupError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} is not Rathke's model of circular scans ({type(error).__name__}: {error}).\n"
            "Give datafiles/model2D.mat from github.com/FabianRathke/octSegmentation, or a run of "
            "`train layers`."
        ) from None


def _build(stored: dict[str, Any]) -> PatchSegmenter:
    classes, shape = stored["appearanceModel"], stored["shapeModel"]
    columns = np.arange(0, _GEOMETRY.columns, _COLUMN_STEP)
    # Its right half lies one column further on, which is nothing to so smooth a prior.
    if np.abs(shape["columnsShape"] - 1 - columns).max() > 1:
        raise ValueError("it is for other columns")
    modes = shape["WML"].reshape(len(_BOUNDARIES), len(columns), -1)
    model = _Published(
        geometry=asdict(_GEOMETRY),
        boundary_names=_BOUNDARIES,
        column_step=_COLUMN_STEP,
        coupling=_COUPLING,
        rank=modes.shape[2],
        usual=_USUAL,
    )
    # MATLAB counts rows from 1 and lays patches out by columns. `sigmaML` is a variance.
    model.set_prior(Prior(shape["mu"].reshape(modes.shape[:2]) - 1, modes, shape["sigmaML"]))
    model.set_patches(
        Patches(
            classes[0]["W"].reshape(SIDE, SIDE, COMPONENTS, order="F"),
            classes[0]["mu"].reshape(SIDE, SIDE, order="F"),
            np.array([gaussian["class_mean"] for gaussian in classes]),
            np.array([_dense(gaussian["P"]) for gaussian in classes]),
        )
    )
    return model.eval()


def _dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
