"""The colour measure of false lesions: spots that are redder or brighter than their surroundings.

Images are (N, 3, S, S) in [0, 1] with (N, 1, S, S) masks. Lengths and areas are stated for 256 px,
and scale with the side.
"""

import torch
from torch import Tensor

from hpc_retina.nn.filters import field_smooth, smooth

SPOT_SIDE = 256
BLACK_LEVEL = 10 / 255
"""Added before a logarithm, so that noise in the dark is not taken for colour."""
RED_SPOT = 0.075
"""The redness at which half of IDRiD's haemorrhages peak."""
BRIGHT_SPOT = 0.15
"""A spot of this brightness has 16% more green than its surroundings."""
MIN_SPOT_AREA = 20
"""A photograph has gained a spot if this many pixels are new."""
_SPOT_SIGMA = 2 / SPOT_SIDE
_SURROUND_SIGMA = 14 / SPOT_SIDE


def redness(images: Tensor, mask: Tensor) -> Tensor:
    """How much higher log(red / green) is at each place than around it."""
    levels = (images[:, :2] + BLACK_LEVEL).log()
    return _against_surroundings(levels[:, :1] - levels[:, 1:], mask)


def brightness(images: Tensor, mask: Tensor) -> Tensor:
    """How much higher log(green) is at each place than around it."""
    return _against_surroundings((images[:, 1:2] + BLACK_LEVEL).log(), mask)


def new_spots(after: Tensor, baselines: list[Tensor], mask: Tensor) -> dict[str, Tensor]:
    """Where `after` has `red` and `bright` spots that none of the `baselines` has, as bool maps.

    A place counts by how far it stands out beyond the baselines. A pale place that has only
    faded is no red spot, and a dark one that has faded is no bright spot.
    """
    interior = mask * smooth(mask, 2 * _SPOT_SIGMA * mask.shape[-1]) > 0.95
    spots = {}
    for kind, measure, threshold in (
        ("red", redness, RED_SPOT),
        ("bright", brightness, BRIGHT_SPOT),
    ):
        before = torch.stack([measure(images, mask) for images in baselines]).amax(0).relu()
        spots[kind] = (measure(after, mask) - before >= threshold) & interior
    return spots


def spot_area(spots: Tensor) -> Tensor:
    """(N,) areas of bool maps, in the pixels of a 256 px image."""
    return spots.sum((1, 2, 3)) * (SPOT_SIDE / spots.shape[-1]) ** 2


def _against_surroundings(plane: Tensor, mask: Tensor) -> Tensor:
    side = plane.shape[-1]
    near = field_smooth(plane, mask, _SPOT_SIGMA * side)
    return near - field_smooth(plane, mask, _SURROUND_SIGMA * side)
