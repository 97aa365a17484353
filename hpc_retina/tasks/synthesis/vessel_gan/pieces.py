"""The geometry of growth: the pieces that a vessel's plan and a tip's decisions lay down."""

import numpy as np

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    BRANCH_DELAY,
    PLAN,
    STEP,
    TURN_SCALE,
    Piece,
    disc_centre,
    field_depth,
    goals_of,
    places_of,
    trait,
)

_WIDTHS = [at for at, name in enumerate(PLAN) if name.endswith("width")]
_CONTRASTS = [at for at, name in enumerate(PLAN) if name.endswith("contrast")]
_WIDER_BRANCH, _DARKER_BRANCH = 0.12, 0.6
_THINNER_ARCADE, _FAINTER_ARCADE = 0.15, 0.3
_LAST_PIECES = 6
_USUAL_END = np.array([-5.25, -0.6])
"""The log width and log contrast at which traced vessels end."""
_FADING_PIECES, _RIM = 5, 0.02


def first_pieces_of_trunks(traits: np.ndarray, trunks: np.ndarray) -> np.ndarray:
    directions, plans, (bearings, offsets) = trunks[:, 0], trunks[:, 1:-2], trunks[:, -2:].T
    bearings = bearings + directions + plans[:, list(PLAN).index("bow")]
    starts = disc_centre(traits) + offsets * trait(traits, "disc_radius") * np.exp(1j * bearings)
    return _first_pieces(starts, directions, plans)


def nearly_as_strong(plans: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The plans of second arcades, widened and darkened until they can match the first."""
    least = np.full(plans.shape, -np.inf)
    least[:, _WIDTHS] = others[:, _WIDTHS] - _THINNER_ARCADE
    least[:, _CONTRASTS] = others[:, _CONTRASTS] - _FAINTER_ARCADE
    return np.asarray(np.maximum(plans, least))


def first_pieces_of_branches(tips: np.ndarray, angles: np.ndarray, plans: np.ndarray) -> np.ndarray:
    """No branch is much wider or darker than its parent."""
    limits = np.full(plans.shape, np.inf)
    limits[:, _WIDTHS] = tips[:, [Piece.LOG_WIDTH]] + _WIDER_BRANCH
    limits[:, _CONTRASTS] = tips[:, [Piece.LOG_CONTRAST]] + _DARKER_BRANCH
    directions = tips[:, Piece.HEADING] + angles
    pieces = _first_pieces(places_of(tips), directions, np.minimum(plans, limits))
    pieces[:, Piece.ORDER] = tips[:, Piece.ORDER] + 1
    pieces[:, Piece.TIME] = tips[:, Piece.TIME] + BRANCH_DELAY
    return pieces


def _first_pieces(starts: np.ndarray, directions: np.ndarray, plans: np.ndarray) -> np.ndarray:
    width, log_pieces, straightness, bows, end_width, contrast, end_contrast = plans.T
    pieces, counts = np.zeros((len(starts), len(Piece))), np.floor(np.exp(log_pieces))
    goals = starts + STEP * counts * straightness * np.exp(1j * directions)
    pieces[:, Piece.GOAL_X], pieces[:, Piece.GOAL_Y] = goals.real, goals.imag
    pieces[:, Piece.LOG_WIDTH], pieces[:, Piece.LOG_CONTRAST] = width, contrast
    changes = np.array([end_width - width, end_contrast - contrast])
    pieces[:, [Piece.WIDENING, Piece.DARKENING]] = (changes * (counts > 1) / (counts - 1).clip(1)).T
    pieces[:, Piece.REMAINING] = counts - 1
    return _laid(pieces, starts, directions + bows)


def next_pieces(tips: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The pieces with which the vessels of `tips` go on."""
    branches, angles, turns = decisions.T
    pieces, turns = tips.copy(), TURN_SCALE * np.sinh(turns)
    pieces[:, [Piece.LOG_WIDTH, Piece.LOG_CONTRAST]] += tips[:, [Piece.WIDENING, Piece.DARKENING]]
    pieces[:, Piece.TURN], pieces[:, Piece.EARLIER_TURN] = turns, tips[:, Piece.TURN]
    pieces[:, [Piece.AGE, Piece.SINCE_BRANCH, Piece.TIME]] += 1
    pieces[:, Piece.REMAINING] -= 1
    pieces[:, Piece.SINCE_BRANCH] *= 1 - branches
    pieces[:, Piece.BRANCH_ANGLE] = np.where(branches, angles, tips[:, Piece.BRANCH_ANGLE])
    return _laid(pieces, places_of(tips), tips[:, Piece.HEADING] + turns)


def _laid(pieces: np.ndarray, starts: np.ndarray, headings: np.ndarray) -> np.ndarray:
    ends = starts + STEP * np.exp(1j * headings)
    pieces[:, Piece.X], pieces[:, Piece.Y] = ends.real, ends.imag
    pieces[:, Piece.HEADING] = headings
    return pieces


def goes_on(tips: np.ndarray) -> np.ndarray:
    """Whether each vessel grows further. One that has just missed its goal does not turn back."""
    to_goal, remaining = goals_of(tips) - places_of(tips), tips[:, Piece.REMAINING]
    ahead = (to_goal * np.exp(-1j * tips[:, Piece.HEADING])).real > 0.4 * np.abs(to_goal)
    return np.asarray((remaining > 0) & (ahead | (remaining >= _LAST_PIECES)))


def with_fading_ends(tree: np.ndarray, traits: np.ndarray) -> np.ndarray:
    """A vessel that ends inside the field of view fades away."""
    fades = field_depth(traits, goals_of(tree)) > _RIM
    fading = fades * np.exp(-tree[:, Piece.REMAINING] / _FADING_PIECES)
    faded, profile = tree.copy(), [Piece.LOG_WIDTH, Piece.LOG_CONTRAST]
    faded[:, profile] -= fading[:, None] * (tree[:, profile] - _USUAL_END).clip(0)
    return faded
