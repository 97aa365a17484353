"""Random flips, crops and rotations, on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.methods.protocol import Step

_LEAST_CROP = 0.85


def flip(planes: Tensor, step: Step) -> Tensor:
    """Mirror each of (N, C, H, W) sideways and upside down, each with a chance of one half."""
    for axis in (2, 3):
        planes = torch.where(step.uniform(1, 1, 1) < 0.5, planes.flip(axis), planes)
    return planes


def crop_and_rotate(planes: Tensor, step: Step) -> Tensor:
    """Any angle, and a crop of 85% of the side or more, brought back to the full size."""
    angle = 2 * math.pi * step.uniform()
    scale = _LEAST_CROP + (1 - _LEAST_CROP) * step.uniform()
    x, y = (2 * step.uniform(2) - 1).T * (1 - scale)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrices = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(planes.shape), align_corners=False)
    return F.grid_sample(planes, grid, align_corners=False)
