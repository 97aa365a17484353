"""Separable filters on square (..., S, S) planes, each as two matrix products.

At training sizes this is several times quicker than convolving or interpolating a few channels,
above all in the backward pass.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F


def smooth(planes: Tensor, sigma: float) -> Tensor:
    """Gaussian blur, with `sigma` in pixels and zeros beyond the frame."""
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


def resampling(side: int, new_side: int) -> Tensor:
    """(new_side, side) weights of Catmull-Rom resampling, which keeps a ramp straight."""
    eye = torch.eye(side)[None, None]
    return F.interpolate(eye, (new_side, side), mode="bicubic", antialias=True)[0, 0]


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


def _averaging(side: int, new_side: int) -> Tensor:
    return F.adaptive_avg_pool1d(torch.eye(side), new_side).T.contiguous()


def _b_spline(side: int, new_side: int) -> Tensor:
    places = (torch.arange(new_side) + 0.5) * side / new_side - 0.5
    distance = (places[:, None] - torch.arange(side)).abs()
    weights = (2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3
    return weights / weights.sum(dim=1, keepdim=True)


def _bicubic(side: int, new_side: int) -> Tensor:
    return F.interpolate(torch.eye(side)[None, None], (new_side, side), mode="bicubic")[0, 0]
