"""Comparing photographs by their vessel pattern, however they are turned, zoomed or shifted.

A pattern is the middle frequencies of an image's contrast-normalised detail, which colour and
compression hardly touch. Turning or zooming an image does the same to its spectrum, so one FFT
gives the pattern in every pose.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.nn.filters import GRID, field_smooth, fine_detail, on_grid, smooth

_LOWEST, _HIGHEST = 5, 20
"""The band, in cycles across the image. Below it all retinas are alike."""
_MAX_SHIFT, _SHIFT_STEP = 6, 0.5
"""The shifts that are tried, in pixels of the grid."""
_FAINT = 0.004
_PADDED = 4 * GRID
"""Zero padding makes the spectrum smooth enough to interpolate."""


@cache
def _band() -> tuple[Tensor, Tensor, Tensor]:
    """The vertical and horizontal frequencies kept, and the weight of each pair of them."""
    down, across = torch.arange(-_HIGHEST, _HIGHEST + 1), torch.arange(1, _HIGHEST + 1)
    radius = torch.hypot(down[:, None].float(), across.float())
    return down, across, radius * ((radius >= _LOWEST) & (radius <= _HIGHEST))


def _normalised_detail(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to (N, 1, GRID, GRID), fading out towards the rim."""
    images, field = on_grid(pictures)
    detail = fine_detail(images, field)
    normalised = detail / (field_smooth(detail**2, field, 2.5).sqrt() + _FAINT)
    return normalised * (2 * smooth(field, 2.5) - 1).relu() ** 2


def _centring(down: Tensor, across: Tensor) -> Tensor:
    """Moves the origin to the centre, so that mirroring only reorders a spectrum."""
    return torch.exp(1j * math.pi * (down[:, None] + across) * (GRID - 1) / GRID)


def _unit(spectra: Tensor) -> Tensor:
    norms = torch.view_as_real(spectra).square().sum((-3, -2, -1)).sqrt()
    return spectra / norms.clamp_min(1.0)[..., None, None]


def patterns(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to complex (N, down, across) spectra of unit length, or zero if blank."""
    down, across, weight = _band()
    spectra = torch.fft.rfft2(_normalised_detail(pictures))[:, 0, down][..., across]
    return _unit(spectra * weight * _centring(down, across))


class PosedPatterns:
    """The patterns of some pictures, in any pose. A pose is (degrees, log of the zoom)."""

    def __init__(self, pictures: np.ndarray) -> None:
        spectra = torch.fft.fft2(_normalised_detail(pictures)[:, 0], (_PADDED, _PADDED))
        cycles = torch.fft.fftshift(torch.fft.fftfreq(_PADDED)) * GRID
        centred = torch.fft.fftshift(spectra, (1, 2)) * _centring(cycles, cycles)
        self._spectra = torch.view_as_real(centred).permute(0, 3, 1, 2)

    def at(self, picture: int, poses: Tensor) -> Tensor:
        """One picture's complex (P, down, across) patterns in the (P, 2) `poses`."""
        down, across, weight = _band()
        degrees, log_zoom = poses.T[..., None, None]
        cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        y, x = down[:, None], across
        cycles = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
        grid = (cycles * log_zoom.exp()[..., None] + GRID / 2) * _PADDED / GRID
        grid = (2 * grid / (_PADDED - 1) - 1).flatten(0, 1)[None]
        parts = F.grid_sample(self._spectra[picture][None], grid, align_corners=True)[0]
        return _unit(torch.complex(*parts).view(-1, *weight.shape) * weight)


def speckle(spectra: Tensor) -> Tensor:
    """Shift-invariant descriptors of unit length: locally normalised spectral magnitudes."""
    inside = _band()[2] > 0
    magnitude = torch.view_as_real(spectra).square().sum(-1).sqrt()
    rows, columns = (_box(length) for length in inside.shape)
    local = rows @ magnitude @ columns / (rows @ inside.float() @ columns).clamp_min(0.025)
    return F.normalize(((magnitude - local) / (local + 1e-4))[:, inside], dim=1)


def emphasise_low_frequencies(speckles: Tensor) -> Tensor:
    """Low frequencies survive compression, and a pose that is slightly wrong, better."""
    radius = _band()[2]
    return speckles / radius[radius > 0] ** 2


@cache
def _box(length: int) -> Tensor:
    """The matrix that sums five neighbours."""
    places = torch.arange(length)
    return ((places[:, None] - places).abs() <= 2).float()


def best_correlation(queries: Tensor, known: Tensor) -> Tensor:
    """The correlation of patterns that broadcast together, at the best shift and half turn."""
    down, across, _ = _band()
    shifts = torch.arange(-_MAX_SHIFT, _MAX_SHIFT + _SHIFT_STEP, _SHIFT_STEP)[:, None]
    rows, columns = (torch.exp(2j * math.pi * shifts * axis / GRID) for axis in (down, across))
    products = torch.stack([queries * known.conj(), queries * known])
    return ((products @ columns.T).mT @ rows.T).real.amax((0, -2, -1))
