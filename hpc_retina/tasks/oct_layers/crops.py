"""The random crops that the network trains on, and its loss on them."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.tasks.oct_layers.shape_prior import completed

OUT_OF_VIEW = -1e4
"""The row of a boundary that is known not to be in a crop. NaN is a row that nobody drew."""

_UPSIDE_DOWN, _ANYWHERE = 0.05, 0.12  # shares of the crops
_LABEL_SPREAD_PX = 0.6
_RAREST = 3.0  # standard deviations; beyond them, a mistake in the labels would get no more weight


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
    weights = (scores**2).mean(axis=1).clip(max=_RAREST**2) ** 2
    return np.asarray(weights.filled(0) + 0.01 * np.isfinite(shapes).any(axis=1))


def random_crop(
    bscan: np.ndarray,
    boundaries: np.ndarray,
    shape: tuple[int, int],
    column_step: int,
    rng: np.random.Generator,
    focus: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A warped and relit crop of a standardised scan, and its (K, M) boundaries.

    It holds the column `focus`, if one is given. A few crops are upside down, as the mirror image
    of a retina too near the scanner is. They are labelled as holding no boundary.
    """
    height, width = shape
    labelled = np.flatnonzero(np.isfinite(boundaries).any(axis=0))
    columns = _columns(
        labelled, rng.choice(labelled) if focus is None else focus, width, bscan.shape[1], rng
    )
    left = np.floor(columns[::column_step]).astype(int).clip(0, max(bscan.shape[1] - 2, 0))
    share = (columns[::column_step] - left).clip(0, 1)
    drawn = boundaries[:, left] * (1 - share) + boundaries[:, left + 1] * share

    ends = np.nanmin(boundaries[:, labelled], axis=0), np.nanmax(boundaries[:, labelled], axis=0)
    middle = np.interp(columns, labelled, (ends[0] + ends[1]) / 2).mean()
    if rng.random() < _ANYWHERE:
        middle = rng.uniform(0, len(bscan))
    rows = _rows(middle + height * rng.uniform(-0.17, 0.17), shape, rng)

    grid = np.stack(
        np.broadcast_arrays(columns / (bscan.shape[1] - 1), rows / (len(bscan) - 1)), -1
    )
    source, where = torch.from_numpy(bscan), torch.from_numpy(2 * grid.astype(np.float32) - 1)
    crop = F.grid_sample(source[None, None], where[None], align_corners=True)[0, 0].numpy()
    crop, target = _relit(crop, rng), _places(drawn, rows[:, ::column_step])
    if rng.random() < _UPSIDE_DOWN:
        return crop[::-1].copy(), np.full_like(target, OUT_OF_VIEW)
    return crop, target


def _columns(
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


def _rows(middle: float, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """The source row of each pixel, rising down each column: tilted, bent and locally swollen."""
    height, width = shape
    stretch = np.exp(rng.uniform(-0.2, 0.2) + rng.uniform(0, 0.3) * _field((7, 4), shape, rng))
    rows = stretch.cumsum(axis=0)
    tilt = rng.normal(0, 0.12) * (np.arange(width) - width / 2)
    bend = rng.uniform(0, 0.03) * height * _field((1, 5), (1, width), rng)
    return rows - rows[height // 2] + middle + tilt + bend


def _field(knots: tuple[int, int], shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Smooth noise of about unit variance."""

    def basis(count: int, length: int) -> np.ndarray:
        bumps = np.exp(-((np.linspace(0, count - 1, length)[:, None] - np.arange(count)) ** 2))
        return bumps / np.linalg.norm(bumps, axis=1, keepdims=True)

    return basis(knots[0], shape[0]) @ rng.standard_normal(knots) @ basis(knots[1], shape[1]).T


def _places(drawn: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Where the source rows `drawn` (K, M) fall among the rising `rows` (H, M)."""
    order = np.arange(len(rows))
    places = [
        np.interp(wanted, rising, order, OUT_OF_VIEW, OUT_OF_VIEW)
        for wanted, rising in zip(drawn.T, rows.T, strict=True)
    ]
    return np.array(places, np.float32).T


def _relit(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As another scanner or a worse day might show it: contrast, shadows, blur and noise."""
    height, width = crop.shape
    crop = np.where(crop > 0, np.abs(crop) ** np.float32(np.exp(rng.uniform(-0.4, 0.4))), crop)
    gain = np.exp(rng.uniform(-0.3, 0.25) + 0.12 * _field((4, 3), (height, width), rng))
    for _ in range(rng.poisson(0.7)):
        across = (np.arange(width) - rng.uniform(0, width)) / rng.uniform(2, 10)
        gain[rng.integers(height // 2) :] *= 1 - rng.uniform(0.3, 0.9) * np.exp(-(across**2))
    crop = crop * gain.astype(np.float32)
    if rng.random() < 0.3:
        crop[1:-1] = (crop[:-2] + crop[1:-1] + crop[2:]) / 3
        crop[:, 1:-1] = (crop[:, :-2] + crop[:, 1:-1] + crop[:, 2:]) / 3
    noise = rng.standard_normal(crop.shape, np.float32) * np.float32(0.2 * rng.random() ** 2)
    return crop + noise + np.float32(rng.normal(0, 0.05))


def crop_loss(log_rows: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of `BoundaryNet`'s output, given (B, K, M) boundaries.

    It is a mean over all entries, with 0 for those not drawn, so that workers' losses add up.
    """
    height = log_rows.shape[2] - 1
    drawn, inside = target.isfinite(), target >= 0
    target = target.nan_to_num(OUT_OF_VIEW)[:, :, None]
    near = (target.round() + torch.arange(-2, 3, device=target.device)[:, None]).clamp(
        0, height - 1
    )
    weights = (-0.5 * ((near - target.clamp(min=0)) / _LABEL_SPREAD_PX) ** 2).softmax(dim=2)
    found = (weights * log_rows.gather(2, near.long())).sum(dim=2)
    return -(torch.where(inside, found, log_rows[:, :, -1]) * drawn).mean()
