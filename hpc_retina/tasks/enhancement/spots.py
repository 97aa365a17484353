"""The colour measure of false lesions: spots that are redder or brighter than their surroundings.

Images are (N, 3, S, S) in [0, 1] with (N, 1, S, S) masks. Lengths and areas are stated for 256 px,
and scale with the side.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hpc_retina.nn.filters import smooth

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
    return against_surroundings(mask)(red_ratio(images))


def red_ratio(images: Tensor) -> Tensor:
    """log((R + 10) / (G + 10)), in grey levels."""
    return ((images[:, :1] + BLACK_LEVEL) / (images[:, 1:2] + BLACK_LEVEL)).log()


def green_level(images: Tensor) -> Tensor:
    """log(G + 10), less a constant. Brightness is how much higher this is than around a place."""
    return (images[:, 1:2] + BLACK_LEVEL).log()


def new_spots(after: Tensor, baselines: list[Tensor], mask: Tensor) -> dict[str, Tensor]:
    """Where `after` has `red` and `bright` spots that none of the `baselines` has, as bool maps.

    A place counts by how far it stands out beyond the baselines. A pale place that has only
    faded is no red spot, and a dark one that has faded is no bright spot.
    """
    interior = mask * smooth(mask, 2 * _SPOT_SIGMA * mask.shape[-1]) > 0.95
    planes = [torch.cat([red_ratio(each), green_level(each)], 1) for each in (after, *baselines)]
    measured = against_surroundings(mask)(torch.stack(planes))
    redder, brighter = (measured[0] - measured[1:].amax(0).relu()).split(1, dim=1)
    return {"red": (redder >= RED_SPOT) & interior, "bright": (brighter >= BRIGHT_SPOT) & interior}


def redder_places(images: Tensor, clean: Tensor, mask: Tensor) -> Tensor:
    """Where `images` exceed the `clean` ones in redness by `RED_SPOT`, as a bool map.

    This is stricter than `new_spots`. It counts the rim and a pale place that has faded, so a
    degraded input can fail it too.
    """
    return against_surroundings(mask)(red_ratio(images) - red_ratio(clean)) * mask >= RED_SPOT


def spot_area(spots: Tensor) -> Tensor:
    """(N,) areas of bool maps, in the pixels of a 256 px image."""
    return spots.sum((1, 2, 3)) * (SPOT_SIDE / spots.shape[-1]) ** 2


def against_surroundings(mask: Tensor) -> Callable[[Tensor], Tensor]:
    """The filter that takes a plane's mean over 14 px from its mean over 2 px, within `mask`."""
    near, far = (sigma * mask.shape[-1] for sigma in (_SPOT_SIGMA, _SURROUND_SIGMA))
    near_weight, far_weight = (smooth(mask, sigma).clamp_min(1e-3) for sigma in (near, far))

    def difference(plane: Tensor) -> Tensor:
        plane = plane * mask
        return smooth(plane, near) / near_weight - smooth(plane, far) / far_weight

    return difference
