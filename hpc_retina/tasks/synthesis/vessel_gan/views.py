"""What the growth model is shown: the state of a tip, and the vessels and maps around it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    STEP,
    TRUNK_PLAN,
    TURN_SCALE,
    Piece,
    disc_centre,
    disc_distance,
    field_depth,
    fovea,
    goals_of,
    places_of,
    trait,
)

_RINGS, _SECTORS = np.array([0.019, 0.034, 0.06, 0.1, 0.16]), 12
"""A tip sees the other pieces as a histogram of distance and direction."""
_PROBES = [0, *(reach * np.exp(1j * np.pi * n / 4) for reach in (0.04, 0.12) for n in range(8))]
"""Where it reads the maps, with 1 straight ahead."""
_NEVER = 10**6
TIP_VIEW = 36 + 3 * len(_RINGS) * _SECTORS
MAP_VIEW, AIM_VIEW, TRUNK_VIEW = 2 * len(_PROBES), 10, 3 * _SECTORS + 3


def tip_views(
    tips: np.ndarray, traits: np.ndarray, trees: np.ndarray, eyes: np.ndarray
) -> np.ndarray:
    """(N, TIP_VIEW): what each of N tips knows.

    `eyes` gives each tip's row in `traits` and in `trees`, which is (eyes, pieces, len(Piece)).
    """
    return np.hstack([_own_state(tips, traits[eyes]), _surroundings(tips, trees, eyes)])


def _own_state(tips: np.ndarray, traits: np.ndarray) -> np.ndarray:
    place, ahead = places_of(tips), np.exp(1j * tips[:, Piece.HEADING])
    from_disc, from_fovea = place - disc_centre(traits), place - fovea(traits)
    to_goal = goals_of(tips) - place
    to_go = STEP * (tips[:, Piece.REMAINING] + 3)
    vectors = [
        3 * place,
        ahead,
        from_disc / (from_disc - from_fovea),
        3 * to_goal / to_go * ahead.conj(),
        3 * to_goal,
        *(away / (np.abs(away) + 0.02) * ahead.conj() for away in (from_disc, from_fovea)),
    ]
    depths = [field_depth(traits, place + steps * STEP * ahead) for steps in (0, 2, 5)]
    numbers = [
        np.log(disc_distance(traits, place) + 0.3) - 1,
        np.log(np.abs(from_fovea) + 0.02) + 1.5,
        *(2 * np.exp(-depth.clip(0) / STEP) for depth in depths),
        2 * (tips[:, Piece.LOG_WIDTH] + 5),
        2 * (tips[:, Piece.LOG_WIDTH] - trait(traits, "log_vessel_width")),
        tips[:, Piece.LOG_CONTRAST],
        *np.arcsinh(10 * tips[:, [Piece.WIDENING, Piece.DARKENING]].T),
        *np.arcsinh(tips[:, [Piece.TURN, Piece.EARLIER_TURN]].T / TURN_SCALE),
        *np.log1p(tips[:, [Piece.AGE, Piece.SINCE_BRANCH, Piece.REMAINING]].T) - 1.5,
        np.sin(tips[:, Piece.BRANCH_ANGLE]),
        np.minimum(tips[:, Piece.ORDER], 3) - 1,
        *(tips[:, [Piece.AGE, Piece.REMAINING]].T == 0),
        np.minimum(tips[:, Piece.TIME] / 60, 3) - 1,
        3 * np.abs(to_goal) / to_go - 2,
        np.exp(-field_depth(traits, place + to_goal).clip(0) / 0.03),
    ]
    return np.column_stack([*np.real(vectors), *np.imag(vectors), *numbers])


def _surroundings(tips: np.ndarray, trees: np.ndarray, eyes: np.ndarray) -> np.ndarray:
    """For each ring and sector: how many pieces there are so far, how wide, and how parallel."""
    x, y, times = (
        trees[..., column].astype(np.float32) for column in (Piece.X, Piece.Y, Piece.TIME)
    )
    own_x, own_y, now = tips[:, [Piece.X, Piece.Y, Piece.TIME]].T.astype(np.float32)[..., None]
    squares = np.square(x[eyes] - own_x) + np.square(y[eyes] - own_y)
    times = np.where(times < 0, np.float32(_NEVER), times)
    pairs = np.flatnonzero((squares < np.float32(_RINGS[-1] ** 2)) & (times[eyes] <= now))
    pairs = pairs[squares.flat[pairs] > 0]
    rows, pieces = np.divmod(pairs, trees.shape[1])
    owners, headings = eyes[rows], tips[rows, Piece.HEADING]
    down, across = y[owners, pieces] - own_y[rows, 0], x[owners, pieces] - own_x[rows, 0]
    bearings = (np.arctan2(down, across, dtype=tips.dtype) - headings) * (_SECTORS / (2 * np.pi))
    rings = np.searchsorted(_RINGS[:-1] ** 2, squares.flat[pairs])
    cells = (rows * len(_RINGS) + rings) * _SECTORS + bearings.round().astype(int) % _SECTORS
    widths = np.exp(trees[owners, pieces, Piece.LOG_WIDTH] + 5)
    alignments = np.cos(2 * (trees[owners, pieces, Piece.HEADING] - headings))
    total = len(tips) * len(_RINGS) * _SECTORS
    sums = [np.bincount(cells, weights, total) for weights in (None, widths**2, alignments)]
    return np.asarray(np.arcsinh(np.hstack([part.reshape(len(tips), -1) for part in sums])))


def aim_views(
    traits: np.ndarray, starts: np.ndarray, directions: np.ndarray, angles: np.ndarray
) -> np.ndarray:
    """(N, AIM_VIEW): what lies in the direction of new vessels, at `angles` to their parents."""
    aim, from_disc = np.exp(1j * directions), starts - disc_centre(traits)
    outwards, fovea_ahead = starts * aim.conj(), (fovea(traits) - starts) * aim.conj()
    to_rim = np.sqrt((0.25 - outwards.imag**2).clip(0)) - outwards.real
    vectors = [aim, np.exp(1j * angles), aim.conj() * from_disc / (np.abs(from_disc) + 0.02)]
    vectors.append(fovea_ahead / (np.abs(fovea_ahead) + 0.1))
    distances = [4 * to_rim - 1.5, np.log(to_rim.clip(0) + 0.02) + 1.5]
    return np.column_stack([*np.real(vectors), *np.imag(vectors), *distances])


def trunk_views(trunks: np.ndarray) -> np.ndarray:
    """(..., T + 1, TRUNK_VIEW): what is known before each of T trunks, and after the last.

    That is how many leave in each direction and how much they carry, and the latest one's size.
    """
    directions, *plan = np.moveaxis(trunks, -1, 0)
    values = dict(zip(TRUNK_PLAN, plan, strict=True))
    sectors = np.linspace(0, 2 * np.pi, _SECTORS, endpoint=False)
    ends, starts = (
        np.exp(6 * (np.cos(angles[..., None] - sectors) - 1))
        for angles in (directions, directions + values["bow"])
    )
    log_sizes = (values["log_width"] + values["end_log_width"] + values["log_pieces"] + 7)[
        ..., None
    ]
    amounts = [ends, starts, ends * np.exp(log_sizes), np.ones_like(log_sizes) / 5]
    views = np.concatenate(
        [np.arcsinh(np.concatenate(amounts, -1).cumsum(-2)), log_sizes, np.ones_like(log_sizes)], -1
    )
    return np.concatenate([np.zeros_like(views[..., :1, :]), views], -2)


def map_views(maps: Tensor, tips: Tensor) -> Tensor:
    """(N, T, MAP_VIEW): the vessels' density, and the relative brightness, around each tip."""
    x, y, headings = (tips[..., column, None] for column in (Piece.X, Piece.Y, Piece.HEADING))
    ahead, aside = tips.new_tensor([[p.real for p in _PROBES], [p.imag for p in _PROBES]])
    cos, sin = headings.cos(), headings.sin()
    grid = 2 * torch.stack([x + ahead * cos - aside * sin, y + ahead * sin + aside * cos], -1)
    green, density = F.grid_sample(
        maps[:, 1::2], grid, padding_mode="border", align_corners=False
    ).unbind(1)
    return torch.cat([4 * (green - green.mean(2, keepdim=True)), 4 * density - 1.5], 2)


def ragged_map_views(maps: Tensor, tips: np.ndarray, eyes: np.ndarray) -> Tensor:
    """`map_views` for tips of which each eye has its own number. `eyes` is sorted."""
    ranks = np.arange(len(eyes)) - np.searchsorted(eyes, eyes)
    padded = np.zeros((len(maps), ranks.max() + 1, len(Piece)))
    padded[eyes, ranks] = tips
    return map_views(maps, torch.from_numpy(padded))[eyes, ranks]
