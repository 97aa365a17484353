"""Separable filters on square (..., S, S) planes, each as two matrix products.

At training sizes this is several times quicker than convolving or interpolating a few channels,
above all in the backward pass. Only a CPU's blur of large planes is a convolution.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.store.pictures import resize

_MIN_CONVOLVED_SIDE = 128
"""From here on, a CPU spends most of a blur's matrix product on zeros."""


def smooth(planes: Tensor, sigma: float) -> Tensor:
    """Gaussian blur, with `sigma` in pixels and zeros beyond the frame."""
    side = planes.shape[-1]
    if planes.is_cpu and planes.dtype == torch.float32 and side >= _MIN_CONVOLVED_SIDE:
        blurred: Tensor = _SymmetricFilter.apply(planes, _gaussian_taps(side, sigma))
        return blurred
    return _apply(planes, _gaussian, sigma)


def shrink(planes: Tensor, side: int) -> Tensor:
    """Means over equal areas."""
    return _apply(planes, _averaging, side)


def stretch(planes: Tensor, side: int) -> Tensor:
    """Bicubic enlargement."""
    return _apply(planes, _bicubic, side)


def spline(planes: Tensor, side: int) -> Tensor:
    """Enlargement as a cubic B-spline's control points: softer than `stretch`, and ripple-free."""
    return _apply(planes, _b_spline, side)


def resample(planes: Tensor, side: int) -> Tensor:
    """Antialiased Catmull-Rom resampling to any size. It keeps a ramp straight."""
    return planes if planes.shape[-1] == side else _apply(planes, _catmull_rom, side)


def shrink_field(
    images: Tensor, field: Tensor, side: int, method: Callable[[Tensor, int], Tensor] = shrink
) -> tuple[Tensor, Tensor]:
    """(N, C, S, S) images and their fields of view at `side` px, without darkening the rim."""
    if images.shape[-1] == side:
        return images, field
    coverage = method(field, side)
    inside = (coverage >= 0.5).to(images.dtype)
    return method(images * field, side) / coverage.clamp_min(0.5) * inside, inside


def sampling_weights(side: int, start: float, stop: float, pixels: int) -> Tensor:
    """Catmull-Rom weights (pixels, side) that stretch `side` values from `start` to `stop`."""
    scale = side / (stop - start)
    places = ((torch.arange(pixels) + 0.5 - start) * scale - 0.5).clamp(0, side - 1)[:, None]
    band = min(side, 2 * math.ceil(2 * max(1, scale)))  # the other weights are zero
    taps = (places.long() + 1 - band // 2).clamp(0, side - band) + torch.arange(band)
    distance = (places - taps).abs() / max(1, scale)
    near = (1.5 * distance - 2.5) * distance.square() + 1
    far = -0.5 * (distance - 1) * (2 - distance).relu().square()
    weights = torch.where(distance < 1, near, far)
    return torch.zeros(pixels, side).scatter_(1, taps, weights / weights.sum(dim=1, keepdim=True))


def _apply(planes: Tensor, make: Callable[..., Tensor], argument: float) -> Tensor:
    matrix = _matrix(make, planes.shape[-1], argument, planes.device).to(planes.dtype)
    return matrix @ (planes.contiguous() @ matrix.T)


@lru_cache(maxsize=64)
def _matrix(
    make: Callable[..., Tensor], side: int, argument: float, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # the cached tensor may serve a backward pass later
        return make(side, argument).to(device)


def _gaussian(side: int, sigma: float) -> Tensor:
    distance = (torch.arange(side) - torch.arange(side)[:, None]).abs()
    bell = torch.exp(-0.5 * (distance / sigma).square()) * (distance <= 3 * sigma)
    return bell / bell[side // 2].sum()


@lru_cache(maxsize=64)
def _gaussian_taps(side: int, sigma: float) -> Tensor:
    """The weights of `_gaussian` from one end of its bell to the other."""
    reach = min(int(3 * sigma), side - 1)
    weights = _gaussian(side, sigma)[0, : reach + 1]
    return torch.cat([weights[1:].flip(0), weights])


class _SymmetricFilter(torch.autograd.Function):
    """Filters down and across with symmetric taps. That is its own adjoint, to any order."""

    @staticmethod
    def forward(context: Any, planes: Tensor, taps: Tensor) -> Tensor:
        context.taps, side = taps, planes.shape[-1]
        weight, filtered = taps.expand(side, 1, 1, -1), planes.reshape(-1, side, side)
        for _ in range(2):
            # With columns as channels, this is the layout in which depthwise convolution is fast.
            columns = filtered.unsqueeze(2).contiguous(memory_format=torch.channels_last)
            filtered = F.conv2d(columns, weight, padding=(0, len(taps) // 2), groups=side)
            filtered = filtered[:, :, 0].mT
        return filtered.reshape(planes.shape).detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SymmetricFilter.apply(gradients[0], context.taps), None


def _averaging(side: int, new_side: int) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(side), new_side).T.contiguous()


def _b_spline(side: int, new_side: int) -> Tensor:
    places = (torch.arange(new_side) + 0.5) * side / new_side - 0.5
    distance = (places[:, None] - torch.arange(side)).abs()
    weights = (2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3
    return weights / weights.sum(dim=1, keepdim=True)


def _catmull_rom(side: int, new_side: int) -> Tensor:
    return sampling_weights(side, 0, new_side, new_side)


def _bicubic(side: int, new_side: int) -> Tensor:
    return F.interpolate(torch.eye(side)[None, None], (new_side, side), mode="bicubic")[0, 0]


GRID = 64
_LIT_LEVEL = 8
_DARK = 0.04
"""Added before a logarithm, so that noise in the dark is not taken for contrast."""


def field_smooth(planes: Tensor, field: Tensor, sigma: float) -> Tensor:
    """Gaussian means of (N, C, S, S) over the (N, 1, S, S) field alone."""
    return smooth(planes * field, sigma) / smooth(field, sigma).clamp_min(1e-3)


def fine_detail(images: Tensor, field: Tensor) -> Tensor:
    """(N, 1, S, S) relative contrast in green at the scale of vessels; 0 outside the field."""
    level = (images[:, 1:2] + _DARK).log()
    return (level - field_smooth(level, field, max(1.5, images.shape[-1] / 80))) * field


def lit_area(pictures: np.ndarray) -> np.ndarray:
    """The field of view of uint8 (N, S, S, 3) pictures: what lit pixels enclose on four sides."""
    lit = np.maximum(np.maximum(pictures[..., 0], pictures[..., 1]), pictures[..., 2]) >= _LIT_LEVEL
    inside = np.ones_like(lit)
    for axis in (1, 2):
        inside &= np.logical_or.accumulate(lit, axis)
        inside &= np.flip(np.logical_or.accumulate(np.flip(lit, axis), axis), axis)
    return inside


def on_grid(pictures: np.ndarray) -> tuple[Tensor, Tensor]:
    """Pictures of any size as (N, 3, GRID, GRID) in [0, 1], and their fields less the rim."""
    images = torch.from_numpy(np.stack([resize(picture, GRID) for picture in pictures]))
    lit = torch.from_numpy(lit_area(images.numpy()))[:, None].float()
    return images.permute(0, 3, 1, 2) / 255, (smooth(lit, 1.0) > 0.93).float()


def find_disc(image: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """Down and across from the centre of a uint8 (3, S, S) image, in image widths.

    The eye's name would not even tell the side, since some cameras invert the picture.
    """
    side = min(GRID, image.shape[-1])
    field = shrink(torch.from_numpy(mask)[None].float(), side)
    field = (smooth(field, 1.0) > 0.93).float()
    level = (shrink(torch.from_numpy(image)[None] / 255, side).mean(1, True) + _DARK).log()
    # Bright against its surroundings and crossed by vessels, unlike glare.
    near = field_smooth(level, field, side / 40)
    bright = (near - field_smooth(level, field, side / 8)).relu()
    busy = field_smooth((level - near).abs(), field, side / 20)
    likeness = smooth(bright * busy, side / 64) * smooth(field, side / 24) ** 2
    row, column = divmod(int(likeness.argmax()), side)
    return (row + 0.5) / side - 0.5, (column + 0.5) / side - 0.5
