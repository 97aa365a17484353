"""Random flips, crops and rotations, on the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.training.step import Step

DIFF_AUGMENT_DRAWS = 6
_MIN_CROP = 0.85


def flip(planes: Tensor, step: Step) -> Tensor:
    """Mirror each of (N, C, H, W) sideways and upside down, each with a chance of one half."""
    for axis in (2, 3):
        planes = torch.where(step.uniform(1, 1, 1) < 0.5, planes.flip(axis), planes)
    return planes


def crop_and_rotate(planes: Tensor, step: Step) -> Tensor:
    """Any angle, and a crop of 85% of the side or more, brought back to the full size."""
    angle = 2 * math.pi * step.uniform()
    scale = _MIN_CROP + (1 - _MIN_CROP) * step.uniform()
    x, y = (2 * step.uniform(2) - 1).T * (1 - scale)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrices = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(planes.shape), align_corners=False)
    return F.grid_sample(planes, grid, align_corners=False)


def diff_augment(planes: Tensor, strength: float, draws: Tensor) -> Tensor:
    """Differentiable augmentation (Zhao et al. 2020) of planes whose first three are colour.

    Brightness, saturation, a shift of up to an eighth and a cut-out, all scaled by `strength` and
    chosen by (N, DIFF_AUGMENT_DRAWS) uniform `draws`.
    """
    if not strength:
        return planes
    side = planes.shape[-1]
    saturation, brightness, shifts, cut = draws[..., None, None].split([1, 1, 2, 2], dim=1)
    colour, rest = planes[:, :3], planes[:, 3:]
    grey = colour.mean(1, True)
    colour = grey + (colour - grey) * (1 + strength * (saturation - 0.5))
    colour = colour + strength * (brightness - 0.5) * rest[:, -1:]
    shifts = ((2 * shifts[:, :, 0, 0] - 1) * strength * side / 8).round().long()
    planes = _Shift.apply(torch.cat([colour, rest], dim=1), shifts, math.ceil(strength * side / 8))
    axis = torch.arange(side, device=planes.device)
    rows, columns = ((axis - side * cut[..., 0]).abs() < strength * side / 5).unbind(1)
    return planes * (~(rows[:, None, :, None] & columns[:, None, None, :])).to(planes.dtype)


class _Shift(torch.autograd.Function):
    """Moves each of (N, C, S, S) down and to the left by its (N, 2) `shifts`, up to `reach`.

    Zeros come in. The gradient is the opposite shift, which is far quicker than indexing's own.
    """

    @staticmethod
    def forward(context: Any, planes: Tensor, shifts: Tensor, reach: int) -> Tensor:
        context.shifts, context.reach, side = shifts, reach, planes.shape[-1]
        windows = F.pad(planes, [reach] * 4).unfold(2, side, 1).unfold(3, side, 1)
        images = torch.arange(len(planes), device=planes.device)
        return windows[images, :, reach - shifts[:, 0], reach + shifts[:, 1]]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Shift.apply(gradients[0], -context.shifts, context.reach), None, None
