"""Random changes to training patches, so that a segmenter also works on other cameras and eyes.

They act on `local_contrast`, in which a vessel is about 1 darker than its surroundings. There,
light and exposure have cancelled, haze is a gain, and another camera is a mixing of colours.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import smooth, stretch
from hpc_retina.training.step import Step

_GAIN_SPREAD = (0.4, 0.1, 0.4)
"""Cameras differ most in red, which saturates, and in blue, which the eye's lens absorbs."""
_REFLEX = (0.5, 1.0, 0.8)
_HAEMORRHAGE = (-0.35, -1.0, -0.6)
_EXUDATE = (0.5, 1.0, 0.8)
_PALEST_CHOROID = (0.6, 0.6, 0.2)
_CHOROID_RANGE = (1.5, 0.6, 0.4)


def cut_patches(windows: Tensor, side: int, pitch: tuple[float, float], step: Step) -> Tensor:
    """A patch of `side` pixels from the middle of each (N, C, W, W) window, turned and mirrored.

    `pitch` is the range of the distance between a patch's pixels, in pixels of the window.
    """
    finest, coarsest = pitch
    scale = finest * (coarsest / finest) ** step.uniform() * side / windows.shape[-1]
    mirror = torch.where(step.uniform() < 0.5, -1.0, 1.0)
    grid = _turned_grid(scale * mirror, scale, side, step)
    # Bilinear sampling is quicker, but would blur a window that is no finer than its patch.
    mode = "bilinear" if finest >= 1 else "bicubic"
    return F.grid_sample(windows, grid, mode, align_corners=False)


def vary_camera(contrast: Tensor, field: Tensor, strength: float, step: Step) -> Tensor:
    """Change the rim, colour, contrast, sharpness and noise of (N, 3, S, S) patches."""
    side = contrast.shape[-1]
    rim = smooth(1 - field, 1.4)
    contrast = contrast - rim * (8 * _uniform(step) - 1) * min(strength, 1)

    gains = (strength * step.normal(3) * _colour(_GAIN_SPREAD, contrast.device).flatten()).exp()
    mixing = torch.diag_embed(gains) + 0.12 * strength * step.normal(3, 3)
    red_free = step.uniform(1, 1) < 0.05 * strength
    mixing = torch.where(red_free, mixing[:, 1:2], mixing)
    contrast = (mixing @ contrast.flatten(2)).view_as(contrast)

    haze = 0.25 * step.normal(1, 1, 1) + 0.15 * _smooth_noise(1, 2, side, step)
    contrast = contrast * (strength * haze).exp() + 0.15 * strength * _smooth_noise(
        3, 2, side, step
    )

    blur = (1.5 * _uniform(step) - 0.5) * _chance(0.6 * strength, step)  # below 0, it sharpens
    contrast = torch.lerp(contrast, smooth(contrast, 1.3), blur)

    grain = step.uniform(3, side, side) - 0.5
    mottle = _smooth_noise(3, math.ceil(side / 2), side, step)
    noise = 2 * (grain + grain[:, :1]) + _uniform(step) * mottle
    return (contrast + 0.25 * strength * _uniform(step) ** 2 * noise) * field


def add_distractors(contrast: Tensor, vessels: Tensor, step: Step) -> Tensor:
    """Paint what misleads a vessel segmenter: light reflexes, lesions and the choroid's vessels.

    `vessels` is (N, 1, S, S), from 0 to 1. The vessels stay visible, so their mask still holds.
    """
    side = contrast.shape[-1]
    colour = partial(_colour, device=contrast.device)

    wide_cores = ((smooth(vessels, 2.0) - 0.62) / 0.3).clamp(0, 1)
    reflex = wide_cores * 1.8 * _uniform(step) * _chance(0.35, step)

    texture = _smooth_noise(2, side // 9, side, step) + 0.35 * _smooth_noise(
        2, side // 3, side, step
    )
    blots = (2 * (texture - 1.25 - step.uniform(2, 1, 1))).clamp(0, 1) * (1 - vessels)
    haemorrhages = blots[:, :1] * (0.5 + 2 * _uniform(step)) * _chance(0.25, step)
    exudates = blots[:, 1:] * (0.5 + 3 * _uniform(step)) * _chance(0.25, step)

    choroid = _ribbons(side, step) * (1 - 0.7 * vessels) * (0.2 + _uniform(step))
    tint = colour(_PALEST_CHOROID) + step.uniform(3, 1, 1) * colour(_CHOROID_RANGE)
    return (
        contrast.addcmul(reflex, colour(_REFLEX))
        .addcmul(haemorrhages, colour(_HAEMORRHAGE))
        .addcmul(exudates, colour(_EXUDATE))
        .addcmul(choroid, tint * _chance(0.35, step))
    )


def _ribbons(side: int, step: Step) -> Tensor:
    """(N, 1, side, side) winding bands with a mean of 0: where stretched noise is near 0."""
    across = 0.35 + 0.35 * step.uniform()
    along = across * (0.25 + 0.5 * step.uniform())
    grid = _turned_grid(across, along, math.ceil(side / 2), step)
    cells = math.ceil(side / 5)
    noise = F.grid_sample(step.normal(2, cells, cells), grid, "bicubic", align_corners=False)
    bands = (-(2.2 * noise).square().square().clamp(max=20)).exp().amax(1, keepdim=True)
    return stretch(bands - bands.mean((2, 3), keepdim=True), side)


def _turned_grid(scale_x: Tensor, scale_y: Tensor, side: int, step: Step) -> Tensor:
    """A sampling grid at a random angle, which covers these (N,) shares of its source's sides."""
    angle = 2 * math.pi * step.uniform()
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    rows = [scale_x * cos, scale_x * sin, zero, -scale_y * sin, scale_y * cos, zero]
    matrices = torch.stack(rows, dim=1).view(-1, 2, 3)
    return F.affine_grid(matrices, [len(angle), 1, side, side], align_corners=False)


def _smooth_noise(channels: int, cells: int, side: int, step: Step) -> Tensor:
    return stretch(step.normal(channels, max(cells, 2), max(cells, 2)), side)


def _uniform(step: Step) -> Tensor:
    return step.uniform(1, 1, 1)


def _chance(probability: float, step: Step) -> Tensor:
    return (_uniform(step) < probability).float()


@cache
def _colour(rgb: tuple[float, float, float], device: torch.device) -> Tensor:
    """(3, 1, 1). It is cached, since a copy to the GPU would stall every step."""
    return torch.tensor(rgb, device=device).view(3, 1, 1)
