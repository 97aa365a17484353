"""The random crops that the network trains on, and its loss on them."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.tasks.oct_layers.lesions import NOT_SEEN
from hpc_retina.tasks.oct_layers.shape_prior import completed

_UPSIDE_DOWN_SHARE = 0.05
_ANYWHERE_SHARE = 0.12  # of the crops, which lie at any depth and may miss the retina
_LABEL_SPREAD_PX = 0.6
_MAX_RARITY = 3.0  # standard deviations, so that a mistake in the labels gets no more weight


def crop_rows(shapes: np.ndarray) -> int:
    """A height that holds nearly any of the (n, K, M) shapes, with room around it."""
    filled = completed(shapes)
    thickness = (filled[:, -1] - filled[:, 0])[np.isfinite(shapes).any(axis=1)]
    return 16 * math.ceil((1.25 * float(np.quantile(thickness, 0.95)) + 48) / 16)


def rarity(shapes: np.ndarray) -> np.ndarray:
    """(n, M) weights for the columns of (n, K, M) shapes: high where thicknesses are unusual.

    A fovea or a lesion is a hundredth of a raster, and is the part that people measure.
    """
    thickness = np.ma.masked_invalid(np.log(np.diff(shapes, axis=1).clip(0) + 2))
    layers = thickness.transpose(1, 0, 2).reshape(thickness.shape[1], -1)
    scores = (thickness - layers.mean(axis=1)[:, None]) / (layers.std(axis=1)[:, None] + 0.02)
    weights = (scores**2).mean(axis=1).clip(max=_MAX_RARITY**2) ** 2
    return np.asarray(weights.filled(0) + 0.01 * np.isfinite(shapes).any(axis=1))


def random_crop(
    bscan: np.ndarray,
    boundaries: np.ndarray,
    shape: tuple[int, int],
    column_step: int,
    rng: np.random.Generator,
    focus: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A randomly warped and shaded crop of a standardised scan, and its (K, M) boundaries.

    It holds the column `focus`, if one is given. A few crops are upside down, as the mirror image
    of a retina too near the scanner is. They are labelled as holding no boundary.
    """
    height, width = shape
    placed = np.where(boundaries > NOT_SEEN, boundaries, np.nan)
    labelled = np.flatnonzero(np.isfinite(boundaries).any(axis=0))
    if focus is None:
        focus = int(rng.choice(labelled))
    columns = _source_columns(labelled, focus, width, bscan.shape[1], rng)
    left = np.floor(columns[::column_step]).astype(int).clip(0, max(bscan.shape[1] - 2, 0))
    share = (columns[::column_step] - left).clip(0, 1)
    drawn = placed[:, left] * (1 - share) + placed[:, left + 1] * share
    drawn[boundaries[:, left + (share > 0.5)] == NOT_SEEN] = NOT_SEEN

    tops, bottoms = np.fmin.reduce(placed), np.fmax.reduce(placed)
    known = np.flatnonzero(np.isfinite(tops))
    if rng.random() < _ANYWHERE_SHARE or not len(known):
        top = bottom = rng.uniform(0, len(bscan))
    else:
        top, bottom = (np.interp(columns, known, ends[known]).mean() for ends in (tops, bottoms))
    anchor = (height + bottom - top) / 2 + height * rng.uniform(-0.17, 0.17)
    rows = _source_rows(bottom, int(np.clip(anchor, 0, height - 1)), shape, rng)

    grid = np.empty((height, width, 2), np.float32)
    grid[..., 0] = columns * (2 / (bscan.shape[1] - 1)) - 1
    grid[..., 1] = rows * (2 / (len(bscan) - 1)) - 1
    source, places = torch.from_numpy(bscan)[None, None], torch.from_numpy(grid)[None]
    crop = F.grid_sample(source, places, align_corners=True)[0, 0].numpy()
    crop, target = _random_intensities(crop, rng), _rows_in_crop(drawn, rows[:, ::column_step])
    if rng.random() < _UPSIDE_DOWN_SHARE:
        return crop[::-1].copy(), np.full_like(target, NOT_SEEN)
    return crop, target


def _source_columns(
    labelled: np.ndarray, focus: int, width: int, total: int, rng: np.random.Generator
) -> np.ndarray:
    """The source column of each of the crop's: zoomed, perhaps mirrored, mostly labelled."""
    half = min(np.exp(rng.uniform(-0.25, 0.25)) * width / 2, (total - 1) / 2)
    inset = min(0.8 * half, (labelled[-1] - labelled[0]) / 2)
    centre = np.clip(
        focus + half * rng.uniform(-0.6, 0.6), labelled[0] + inset, labelled[-1] - inset
    )
    centre = np.clip(centre, half, total - 1 - half)
    return centre + half * rng.choice([-1, 1]) * np.linspace(-1, 1, width)


def _source_rows(
    bottom: float, anchor: int, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """The source row of each pixel, rising down each column: tilted, bent and locally swollen.

    The retina's `bottom` falls on the row `anchor`, where no swelling ripples it.
    """
    height, width = shape
    zoom, swelling = rng.uniform(-0.2, 0.2), rng.uniform(0, 0.3)
    rows = np.exp(zoom + swelling * _smooth_noise((7, 4), shape, rng)).cumsum(axis=0)
    tilt = rng.normal(0, 0.12) * (np.arange(width) - width / 2)
    bend = rng.uniform(0, 0.03) * height * _smooth_noise((1, 3), (1, width), rng)
    return rows + (bottom + tilt + bend - rows[anchor]).astype(np.float32)


def _smooth_noise(
    knots: tuple[int, int], shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """float32, of about unit variance."""
    weights = rng.standard_normal(knots).astype(np.float32)
    return _bumps(knots[0], shape[0]) @ weights @ _bumps(knots[1], shape[1]).T


@cache
def _bumps(count: int, length: int) -> np.ndarray:
    bumps = np.exp(-((np.linspace(0, count - 1, length)[:, None] - np.arange(count)) ** 2))
    return (bumps / np.linalg.norm(bumps, axis=1, keepdims=True)).astype(np.float32)


def _rows_in_crop(drawn: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where the source rows `drawn` (K, M) fall among the rising `rows` (H, M)."""
    below = (rows <= drawn[:, None]).sum(axis=1).clip(1, len(rows) - 1)
    upper, lower = (np.take_along_axis(rows, index, axis=0) for index in (below - 1, below))
    places = below - 1 + (drawn - upper) / (lower - upper)
    return np.where((drawn < rows[0]) | (drawn > rows[-1]), NOT_SEEN, places).astype(np.float32)


def _random_intensities(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The crop as another scanner or a worse day might show it: contrast, shadows, blur, noise."""
    height, width = crop.shape
    gamma = math.exp(rng.uniform(-0.6, 0.4))
    crop = np.minimum(crop, 0) + np.maximum(crop, 1e-6) ** gamma
    gain = np.exp(rng.uniform(-0.3, 0.25) + 0.12 * _smooth_noise((4, 3), (height, width), rng))
    for _ in range(rng.poisson(0.7)):
        across = (np.arange(width) - rng.uniform(0, width)) / rng.uniform(2, 10)
        start = rng.integers(height // 2)
        gain[start:] *= (1 - rng.uniform(0.3, 0.9) * np.exp(-(across**2))).astype(np.float32)
    crop *= gain
    if rng.random() < 0.3:
        crop[1:-1] = (crop[:-2] + crop[1:-1] + crop[2:]) / 3
        crop[:, 1:-1] = (crop[:, :-2] + crop[:, 1:-1] + crop[:, 2:]) / 3
    noise = rng.standard_normal(crop.shape, np.float32) * (0.2 * rng.random() ** 2)
    return crop + noise + rng.normal(0, 0.05)


def crop_loss(log_rows: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of `BoundaryNet`'s output, given (B, K, M) boundaries.

    It is a mean over all entries, with 0 for those not drawn, so that workers' losses add up.
    """
    height = log_rows.shape[2] - 1
    drawn, inside = target.isfinite(), target >= 0
    target = target.nan_to_num(NOT_SEEN)[:, :, None]
    near = (target.round() + torch.arange(-2, 3, device=target.device)[:, None]).clamp(
        0, height - 1
    )
    weights = (-0.5 * ((near - target.clamp(min=0)) / _LABEL_SPREAD_PX) ** 2).softmax(dim=2)
    log_likelihood = (weights * log_rows.gather(2, near.long())).sum(dim=2)
    return -(torch.where(inside, log_likelihood, log_rows[:, :, -1]) * drawn).mean()
