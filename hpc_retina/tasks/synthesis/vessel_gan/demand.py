"""Where an eye still lacks vessels: its map of density, less the vessels grown or planned.

Left to itself, the growth model makes clumps and leaves gaps, since an early error feeds on
itself. So it proposes several plans for each new vessel, and the one that meets most demand wins.
The constants make grown trees as long, as evenly spread and as often parallel as traced ones.
"""

import numpy as np

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    DENSITY_GAIN,
    MAP_SIDE,
    STEP,
    Piece,
    field_depth,
    fovea,
    goals_of,
    places_of,
)

_ALONG = (np.arange(20) + 0.5) / 20
"""Where a planned vessel is sampled, from its start to its goal."""
_SIDE = 2 * MAP_SIDE
_CELLS = (np.arange(_SIDE) + 0.5) / _SIDE - 0.5
_SIGMA = 0.02
"""How far to each side a vessel supplies the retina."""
_ENOUGH = 0.3
"""Where less than this is lacking, no further vessel is wanted."""
_CROWDING = 3
"""Too much counts this many times more than too little."""
_BEYOND_THE_FIELD = 0.2
_AVASCULAR_RADIUS, _AVASCULAR_DEPTH = 0.045, 2
_START = 0.05
"""Every branch begins on its parent, so this much of its course counts less."""


class Demand:
    """The vessel density that each of N eyes still lacks, as a share of its mean density."""

    def __init__(self, traits: np.ndarray, densities: np.ndarray) -> None:
        densities = densities.repeat(2, 1).repeat(2, 2).clip(0)
        places, each_eye = _CELLS + 1j * _CELLS[:, None], traits[:, None, None]
        means = densities.mean((1, 2), where=field_depth(each_eye, places) > 0).clip(0.05)
        from_fovea = np.abs(places - fovea(each_eye)) / _AVASCULAR_RADIUS
        # The root flattens the arcades' ridges, which would else attract bundles of vessels.
        self._wanted = np.sqrt(densities / means[:, None, None])
        self._wanted -= _AVASCULAR_DEPTH * np.exp(-(from_fovea**2))
        self._traits, self._gains, self._lacking = traits, DENSITY_GAIN / means, self._wanted.copy()

    def met_by(self, tips: np.ndarray, eyes: np.ndarray) -> np.ndarray:
        """How much each planned vessel would meet. Below 0, its course is already supplied."""
        course = _planned_course(tips)
        lacking = self._lacking[eyes[:, None], *_cells(course)]
        inside = field_depth(self._traits[eyes, None], course) > 0
        lacking = np.where(inside, np.minimum(lacking, _CROWDING * lacking), _BEYOND_THE_FIELD)
        travelled = STEP * (tips[:, [Piece.REMAINING]] + 1) * _ALONG
        return np.asarray(np.average(lacking, 1, (travelled / _START).clip(max=1) ** 2) - _ENOUGH)

    def supply(self, tips: np.ndarray, eyes: np.ndarray) -> None:
        """Take the planned vessels of `tips` off the demand."""
        course, amounts = _planned_course(tips), _planned_areas(tips) * self._gains[eyes, None]
        densities = (amounts[..., None] * _bells(course.imag)).mT @ _bells(course.real)
        for eye, density in zip(eyes, densities, strict=True):
            self._lacking[eye] -= density

    def update(self, trees: np.ndarray, now: int) -> None:
        """Start again from the courses that the vessels have really taken, up to the step `now`."""
        times = trees[..., Piece.TIME]
        laid, growing = np.nonzero((times >= 0) & (times < now)), np.nonzero(times >= now)
        x, y, log_widths = (trees[..., at][laid] for at in (Piece.X, Piece.Y, Piece.LOG_WIDTH))
        eyes = np.append(laid[0], growing[0].repeat(len(_ALONG)))
        rows, columns = _cells(np.append(x + 1j * y, _planned_course(trees[growing])))
        areas = np.append(STEP * np.exp(log_widths), _planned_areas(trees[growing]))
        cells = (eyes * _SIDE + rows) * _SIDE + columns
        amounts = np.bincount(cells, areas * self._gains[eyes], self._wanted.size)
        self._lacking = self._wanted - _BLUR @ amounts.reshape(self._wanted.shape) @ _BLUR


def _cells(places: np.ndarray) -> np.ndarray:
    """The rows and the columns of `places`."""
    cells = (np.stack([places.imag, places.real]) + 0.5) * _SIDE
    return np.asarray(cells.clip(0, _SIDE - 1).astype(int))


def _bells(centres: np.ndarray) -> np.ndarray:
    """(..., _SIDE): a normal density about each of `centres`, along one axis."""
    squares = np.square((centres[..., None] - _CELLS) / _SIGMA)
    # Clipped, since products that underflow are slow.
    return np.asarray(np.exp(-squares.clip(max=100) / 2) / (np.sqrt(2 * np.pi) * _SIGMA))


_BLUR = _bells(_CELLS)


def _planned_course(tips: np.ndarray) -> np.ndarray:
    """(N, len(_ALONG)) places on a parabola that starts as each tip heads, and ends at its goal."""
    starts, goals = places_of(tips)[:, None], goals_of(tips)[:, None]
    reaches = 0.3 * STEP * tips[:, [Piece.REMAINING]]
    bends = starts + reaches * np.exp(1j * tips[:, [Piece.HEADING]])
    before, after = 1 - _ALONG, _ALONG
    return np.asarray(before**2 * starts + 2 * before * after * bends + after**2 * goals)


def _planned_areas(tips: np.ndarray) -> np.ndarray:
    """The area of vessel that each place of `_planned_course` stands for."""
    remaining = tips[:, [Piece.REMAINING]]
    log_widths = tips[:, [Piece.LOG_WIDTH]] + tips[:, [Piece.WIDENING]] * remaining * _ALONG
    return np.asarray(np.exp(log_widths) * STEP * (remaining + 1) / len(_ALONG))
