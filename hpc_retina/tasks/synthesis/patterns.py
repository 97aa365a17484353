"""Comparing photographs by their vessel pattern, however they are turned, zoomed or shifted.

A pattern is the middle frequencies of an image's contrast-normalised detail, which colour and
compression hardly touch. Turning or zooming an image does the same to its spectrum, so one Fourier
transform gives the pattern in every pose. A pattern is a complex tensor of `PATTERN_SHAPE`.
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
_DOWN, _ACROSS = torch.arange(-_HIGHEST, _HIGHEST + 1), torch.arange(1, _HIGHEST + 1)
_RADIUS = torch.hypot(_DOWN[:, None].float(), _ACROSS.float())
_IN_BAND = (_RADIUS >= _LOWEST) & (_RADIUS <= _HIGHEST)
_WEIGHT = _RADIUS * _IN_BAND
PATTERN_SHAPE = tuple(_RADIUS.shape)

_REACH, _SAMPLES_PER_CYCLE = 24, 4
"""Poses are interpolated in a spectrum with this many samples, up to this many cycles."""
_MAX_SHIFT, _SHIFT_STEP = 6, 0.5
"""The shifts that are tried, in pixels of the grid."""
_FAINT = 0.004


def _normalised_detail(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to (N, GRID, GRID), fading out towards the rim."""
    images, field = on_grid(pictures)
    detail = fine_detail(images, field)
    normalised = detail / (field_smooth(detail**2, field, 2.5).sqrt() + _FAINT)
    return (normalised * (2 * smooth(field, 2.5) - 1).relu() ** 2)[:, 0]


def _waves(cycles: Tensor, pixels: Tensor) -> Tensor:
    """exp(2 pi i cycles pixels / GRID), as a complex (cycles, pixels) matrix."""
    return torch.exp(2j * math.pi * cycles[:, None].double() * pixels / GRID).to(torch.complex64)


def _fourier_matrix(cycles: Tensor) -> Tensor:
    """Its origin is the image's centre, so that mirroring only reorders a spectrum."""
    return _waves(-cycles, torch.arange(GRID) - (GRID - 1) / 2)


def _squared_magnitude(spectra: Tensor) -> Tensor:
    return torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)


def _unit(parts: Tensor) -> Tensor:
    """From (2, N, down, across) real and imaginary parts to weighted patterns of unit length."""
    parts = parts * _WEIGHT
    norms = parts.square().sum((2, 3), keepdim=True).sum(0).sqrt()
    return torch.complex(*parts.div_(norms.clamp_min(1.0)))


def patterns(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to N patterns of unit length, or zero if blank."""
    detail = _normalised_detail(pictures).to(torch.complex64)
    spectra = _fourier_matrix(_DOWN) @ (detail @ _fourier_matrix(_ACROSS).T)
    return _unit(torch.view_as_real(spectra).movedim(-1, 0))


def pose_grid(poses: Tensor) -> Tensor:
    """Where `posed` samples a spectrum for (P, 2) poses: degrees, and the log of the zoom."""
    degrees, log_zoom = poses.T[..., None, None]
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    y, x = _DOWN[:, None], _ACROSS
    cycles = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    return cycles * (log_zoom.exp()[..., None] / _REACH)


def fine_spectra(pictures: np.ndarray) -> Tensor:
    """uint8 (N, S, S, 3) to (N, 2, down, across) real and imaginary parts, for `posed`."""
    down, across = _fine_fourier_matrices()
    halfway = (_normalised_detail(pictures)[:, None] @ across).flatten(1, 2)
    return (down @ halfway).unflatten(1, (2, -1))


@cache
def _fine_fourier_matrices() -> tuple[Tensor, Tensor]:
    """The transform as real matrices, which is far less work than a zero-padded FFT."""
    matrix = _fourier_matrix(torch.linspace(-_REACH, _REACH, 2 * _REACH * _SAMPLES_PER_CYCLE + 1))
    return _as_real_matrix(matrix), torch.stack([matrix.real.T, matrix.imag.T])


def _as_real_matrix(matrix: Tensor) -> Tensor:
    """The same product, for vectors that hold all real parts and then all imaginary ones."""
    real, imaginary = matrix.real, matrix.imag
    return torch.cat([torch.cat([real, -imaginary], dim=1), torch.cat([imaginary, real], dim=1)])


def posed(fine_spectrum: Tensor, grid: Tensor) -> Tensor:
    """One picture's pattern in each pose of a `pose_grid`."""
    parts = F.grid_sample(fine_spectrum[None], grid.flatten(0, 1)[None], align_corners=True)
    return _unit(parts.view(2, -1, *PATTERN_SHAPE))


def speckle(spectra: Tensor) -> Tensor:
    """Shift-invariant descriptors of N patterns: their locally normalised magnitudes.

    The result is (2, N, F): the part that mirroring keeps, and the part that it negates. Together
    they have unit length. So one product of each part compares a pattern and its mirror image.
    """
    magnitude = _squared_magnitude(spectra).sqrt_()
    rows, columns, neighbours = _local_mean_matrices()
    local = (rows @ (magnitude @ columns)).div_(neighbours)
    contrast = ((magnitude - local) / (local + 1e-4)).flatten(1)
    lower, upper, scale = _mirror_pairs()
    first, second = (contrast.index_select(1, places) for places in (lower, upper))
    parts = torch.stack([first + second, first - second]).mul_(scale)
    return parts.div_(parts.square().sum(2, keepdim=True).sum(0).sqrt().clamp_min(1e-12))


def emphasise_low_frequencies(speckles: Tensor) -> Tensor:
    """Low frequencies survive compression, and a pose that is slightly wrong, better."""
    return speckles / _RADIUS.flatten()[_mirror_pairs()[0]] ** 2


@cache
def _local_mean_matrices() -> tuple[Tensor, Tensor, Tensor]:
    """The two matrices that sum over 5 x 5 neighbours, and how many of those are in the band."""
    rows, columns = (((axis[:, None] - axis).abs() <= 2).float() for axis in (_DOWN, _ACROSS))
    return rows, columns, (rows @ _IN_BAND.float() @ columns).clamp_min(0.025)


@cache
def _mirror_pairs() -> tuple[Tensor, Tensor, Tensor]:
    """Half of the band's places, their mirror images, and the scale that keeps lengths."""
    places = torch.arange(_RADIUS.numel()).view(PATTERN_SHAPE)
    half = _IN_BAND & (_DOWN[:, None] >= 0)
    lower, upper = places[half], places.flip(0)[half]
    return lower, upper, torch.where(lower == upper, 0.5, math.sqrt(0.5))


def best_correlation(queries: Tensor, known: Tensor) -> Tensor:
    """The correlation of patterns that broadcast together, at the best shift and half turn."""
    across, down = _shift_matrices()
    products = torch.stack([queries * known.conj(), queries * known])
    halfway = torch.view_as_real(products).flatten(-2) @ across
    return (halfway.unflatten(-1, (2, -1)).flatten(-3, -2).mT @ down).amax((0, -2, -1))


@cache
def _shift_matrices() -> tuple[Tensor, Tensor]:
    """Real matrices that take a spectrum to the real part of its inverse transform at each shift.

    Their rows alternate between real and imaginary parts, as a complex tensor does.
    """
    shifts = torch.arange(-_MAX_SHIFT, _MAX_SHIFT + _SHIFT_STEP, _SHIFT_STEP)
    across, down = (
        _as_real_matrix(_waves(axis, shifts).T).unflatten(1, (2, -1)).mT.flatten(1).T
        for axis in (_ACROSS, _DOWN)
    )
    return across.contiguous(), down[:, : len(shifts)].contiguous()
