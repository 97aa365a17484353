"""Reading the masks that a user gives to `sample`, as the vessel trees and discs to paint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from hpc_retina.errors import UserError
from hpc_retina.store.resampling import resize_mask
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import MAP_SIDE, UNCUT, Piece
from hpc_retina.tasks.synthesis.vessel_gan.description import (
    disc_traits,
    tree_traits,
    vessel_density,
)
from hpc_retina.tasks.synthesis.vessel_gan.strokes import TRACING_SIDE, find_strokes
from hpc_retina.tasks.synthesis.vessel_gan.tracing import root_strokes
from hpc_retina.tasks.synthesis.vessel_gan.vessels import tree_arrays

_NAMES = ("vessels", "optic_disc")
_BLUR_PX, _DARKNESS = 2, 0.15
"""A blurred mask stands in for the photograph, so that wider vessels are darker."""


class GivenEye(NamedTuple):
    """What its masks settle of an eye."""

    traits: dict[str, float]
    tree: np.ndarray
    mirrored: bool


def read_masks(masks: Mapping[str, Any], count: int) -> list[GivenEye]:
    """The eyes of `count` square vessel masks and as many disc masks."""
    if not isinstance(masks, Mapping) or set(masks) != set(_NAMES):
        raise UserError(
            "masks must be a dict of `vessels` and `optic_disc`, and no others. "
            "Lesions are sampled for the class."
        )
    vessels, discs = (_stack(name, masks[name], count) for name in _NAMES)
    return [_trace(vessels[number], discs[number], number) for number in range(count)]


def _stack(name: str, masks: Any, count: int) -> np.ndarray:
    planes = np.asarray(masks)
    if planes.dtype != bool or planes.ndim != 3 or planes.shape[:2] != (count, planes.shape[2]):
        raise UserError(
            f"masks['{name}'] must be a bool array of shape ({count}, side, side), "
            f"cropped as a set stores it. It is {planes.dtype} of shape {planes.shape}."
        )
    return planes


def _trace(vessels: np.ndarray, disc: np.ndarray, number: int) -> GivenEye:
    vessels = resize_mask(vessels, TRACING_SIDE)
    traits = disc_traits(resize_mask(disc, TRACING_SIDE))
    if not traits:
        raise UserError(f"masks['optic_disc'][{number}] has no shape like an optic disc.")
    if mirrored := traits["disc_x"] > 0:
        vessels, traits["disc_x"] = vessels[:, ::-1], -traits["disc_x"]
    centre, radius = complex(traits["disc_x"], traits["disc_y"]), traits["disc_radius"]
    darkness = _DARKNESS * ndimage.gaussian_filter(vessels, _BLUR_PX, output=np.float32)
    trunks, loose = root_strokes(find_strokes(vessels), darkness, centre, radius)
    if not trunks:
        raise UserError(f"No vessel of masks['vessels'][{number}] leaves the optic disc.")
    arrays = tree_arrays(trunks, loose, centre, radius)[0]
    tree = arrays["tree"]
    traits |= tree_traits(tree, centre, np.zeros((MAP_SIDE, MAP_SIDE)), vessel_density(tree))
    tree[:, [Piece.LOG_WIDTH, Piece.LOG_CONTRAST]] = arrays["profile"]
    return GivenEye({**traits, "top_cut": UNCUT, "bottom_cut": UNCUT}, tree, mirrored)
