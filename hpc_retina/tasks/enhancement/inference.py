"""Enhancing a photograph of any size: the correction is enlarged, and the photograph is not."""

import numpy as np
import torch
from torch import Tensor

from hpc_retina.nn.filters import resampling
from hpc_retina.store.pictures import resize
from hpc_retina.tasks.enhancement.networks import Enhancer
from hpc_retina.training.devices import to_pictures, to_unit

_STRIP_PIXELS = 2**20


@torch.no_grad()
def enhance_photograph(model: Enhancer, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A uint8 (S, S, 3) photograph, changed only inside its bool (S, S) field of view."""
    side, device = len(image), model.device
    # Divided by the mask's own coverage, or the black outside would darken the reduced rim.
    small = _tensor(resize(image * mask[..., None], model.size), device)
    coverage = _tensor(resize(mask.astype(np.uint8) * 255, model.size)[..., None], device)
    inside = (coverage >= 0.5).float()
    small = (small / coverage.clamp_min(0.5)).clamp(0, 1) * inside
    maps = torch.cat(model.correction(small, inside), dim=1)

    weights = resampling(model.size, side).to(device)
    enhanced = np.empty_like(image)
    height = max(1, _STRIP_PIXELS // side)
    for top in range(0, side, height):
        rows = slice(top, top + height)
        gain, offset = (weights[rows] @ maps @ weights.T).chunk(2, dim=1)
        strip = to_pictures(torch.addcmul(offset, gain, _tensor(image[rows], device)))[0]
        enhanced[rows] = np.where(mask[rows, :, None], strip, image[rows])
    return enhanced


def _tensor(picture: np.ndarray, device: torch.device) -> Tensor:
    return to_unit(picture, device).permute(2, 0, 1)[None]
