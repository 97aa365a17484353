"""An eye as `vessel-gan` describes it: traits, a coarse background, a vessel tree and lesions.

Real eyes are traced into this form and synthetic ones are sampled in it, so the painter gets both
alike. Every eye has its optic disc on the left. Lengths are in widths of the image, and a place is
the complex number x + iy from its centre, with y downwards.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

STEP = 1 / 80
"""The length of one piece of a vessel."""
BRANCH_DELAY = 20
"""A branch starts to grow this many steps after its parent has passed, and so can avoid it."""
MAX_PIECES, MAX_TRUNKS, MAX_SPOTS = 2048, 20, 256
MAP_SIDE = 32
DENSITY_SIGMA, DENSITY_GAIN = 0.045, 4
"""The map of density is the share of the area that is vessel, blurred and magnified by these."""
DARK_LEVEL = 16
"""Grey levels added before a logarithm, so that noise in the dark is not taken for detail."""
LESIONS = ("microaneurysms", "haemorrhages", "hard_exudates", "soft_exudates")
UNCUT = -0.04
"""The cut of a field of view that is a whole circle."""
WIDTHS = (0.002, 0.03)
CONTRASTS = (0.008, 0.7)
"""The least and the most by which a vessel or a lesion changes the logarithm of green."""


class Variable(NamedTuple):
    """A quantity whose distribution is learnt as a histogram of `bins` equal bins."""

    low: float
    high: float
    bins: int = 32
    """With 2, the quantity is yes or no."""


YES_OR_NO = Variable(0, 1, 2)
ANGLE = Variable(-math.pi, math.pi, 48)
LOG_WIDTH = Variable(math.log(WIDTHS[0]), math.log(WIDTHS[1]))

TRAITS = {
    "top_cut": Variable(-0.07, 0.3, 48),
    "bottom_cut": Variable(-0.07, 0.3, 48),
    "disc_x": Variable(-0.52, 0.02, 48),
    "disc_y": Variable(-0.4, 0.4, 48),
    "disc_radius": Variable(0.03, 0.15),
    "disc_log_aspect": Variable(-0.5, 0.5),
    "fovea_distance": Variable(0.15, 0.6),
    "fovea_angle": Variable(-0.7, 0.7),
    "log_red": Variable(-2.4, 0.2, 48),
    "log_green_to_red": Variable(-1.6, 0.3, 48),
    "log_blue_to_green": Variable(-2.2, 0.3, 48),
    "log_vessel_contrast": Variable(-4.5, -0.8),
    "vessel_length": Variable(0, 22, 48),
    "log_vessel_width": Variable(-5.7, -4.2),
    "log_grain": Variable(-6.5, -2.5),
    "log_texture": Variable(-6.5, -2.5),
    "log_red_texture": Variable(-6.5, -2.5),
    "disc_red": Variable(-0.2, 1.2),
    "disc_green": Variable(-0.2, 1.4),
    "log_spots": Variable(-0.6, 6),
}
"""What is true of a whole eye. Each is sampled given those above it."""
TRAIT_INDEX = {name: index for index, name in enumerate(TRAITS)}


class Piece(IntEnum):
    """The columns of a tree. A row is one straight piece of a vessel, which ends at X and Y."""

    X = 0
    Y = 1
    HEADING = 2
    LOG_WIDTH = 3
    LOG_CONTRAST = 4
    """Relative to the eye's `log_vessel_contrast`."""
    TURN = 5
    EARLIER_TURN = 6
    AGE = 7
    """Pieces since its vessel began."""
    SINCE_BRANCH = 8
    BRANCH_ANGLE = 9
    """Of the vessel's latest branch."""
    ORDER = 10
    """0 for a trunk, 1 for its branches, and so on."""
    TIME = 11
    """The step of growth at which it appears. -1 if it could not be traced back to the disc."""
    GOAL_X = 12
    GOAL_Y = 13
    REMAINING = 14
    """The pieces that are still to come."""
    WIDENING = 15
    """What each piece adds to the logarithm of the width."""
    DARKENING = 16


TURN_SCALE = 0.12
"""A turn is learnt as asinh(turn / TURN_SCALE), which gives small turns finer bins."""
DECISIONS = {"branches": YES_OR_NO, "branch_angle": ANGLE, "turn": Variable(-3.5, 3.5, 48)}
"""What happens at the end of a piece. `branch_angle` is the direction of the branch's far end."""

_RELATIVE_CONTRAST = Variable(-2.6, 2.6)
PLAN = {
    "log_width": LOG_WIDTH,
    "log_pieces": Variable(0, 5, 40),
    "straightness": Variable(0.4, 1.01),
    "bow": Variable(-2, 2, 48),
    "end_log_width": LOG_WIDTH,
    "log_contrast": _RELATIVE_CONTRAST,
    "end_log_contrast": _RELATIVE_CONTRAST,
}
"""What is settled when a vessel is born. `straightness` is its chord over its length, and `bow` is
its first heading less the direction of that chord."""

TRUNK_AIM = {"exists": YES_OR_NO, "direction": ANGLE}
TRUNK_PLAN = {**PLAN, "bearing": ANGLE, "offset": Variable(0, 1.3, 24)}
"""A trunk starts `offset` radii from the disc's centre, at `bearing` from its first heading."""

SPOT = {
    "kind": Variable(0, len(LESIONS), len(LESIONS)),
    "log_distance": Variable(-6.5, 0),
    "direction": ANGLE,
    "log_radius": Variable(-6.5, -3),
    "log_contrast": Variable(math.log(CONTRASTS[0]), math.log(CONTRASTS[1])),
}
"""A round spot, placed from the one before it. A large lesion is several that overlap."""


@dataclass
class Eye:
    """Everything that the painter is told about one eye."""

    traits: np.ndarray
    """One value for each of `TRAITS`."""
    maps: np.ndarray
    """(4, MAP_SIDE, MAP_SIDE): the background's log colour, and the density of the vessels."""
    tree: np.ndarray
    """(pieces, len(Piece))."""
    spots: np.ndarray
    """(spots, len(SPOT)). The first is placed from the fovea."""


@dataclass
class TracedEye(Eye):
    """A real eye, with the choices that would have grown it."""

    profile: np.ndarray
    """(pieces, 2): the measured log widths and contrasts. In `tree` they taper evenly."""
    decisions: np.ndarray
    """(pieces, len(DECISIONS)). What does not apply, such as the last piece's turn, is NaN."""
    plans: np.ndarray
    """(branches, len(PLAN)), in the order of the pieces that they leave from."""
    trunks: np.ndarray
    """(trunks, 1 + len(TRUNK_PLAN)): each one's direction and plan, the largest first."""
    mirrored: np.ndarray
    """Whether the photograph has its disc on the right."""

    def as_photographed(self) -> Eye:
        tree = self.tree.copy()
        tree[:, [Piece.LOG_WIDTH, Piece.LOG_CONTRAST]] = self.profile
        return Eye(self.traits, self.maps, tree, self.spots)


def lesions_of_grade(grade: int) -> tuple[str, ...]:
    """The lesions that a DR grade allows: mild DR is microaneurysms alone."""
    return LESIONS if grade > 1 else LESIONS[: max(0, grade)]


def trait(traits: np.ndarray, name: str) -> np.ndarray:
    return traits[..., TRAIT_INDEX[name]]


def disc_centre(traits: np.ndarray) -> np.ndarray:
    return np.asarray(trait(traits, "disc_x") + 1j * trait(traits, "disc_y"))


def fovea(traits: np.ndarray) -> np.ndarray:
    offset = trait(traits, "fovea_distance") * np.exp(1j * trait(traits, "fovea_angle"))
    return np.asarray(disc_centre(traits) + offset)


def disc_distance(traits: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How far `places` are from the disc's centre, where its elliptical edge is at 1."""
    offset, aspect = places - disc_centre(traits), np.exp(trait(traits, "disc_log_aspect") / 2)
    squares = (offset.real * aspect) ** 2 + (offset.imag / aspect) ** 2
    return np.asarray(np.sqrt(squares) / trait(traits, "disc_radius"))


def field_depth(traits: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How far `places` are inside the field of view: a circle, less its top and bottom cuts."""
    below_top = places.imag + 0.5 - trait(traits, "top_cut")
    above_bottom = 0.5 - trait(traits, "bottom_cut") - places.imag
    return np.asarray(np.minimum(0.5 - np.abs(places), np.minimum(below_top, above_bottom)))


def places_of(tree: np.ndarray) -> np.ndarray:
    return np.asarray(tree[..., Piece.X] + 1j * tree[..., Piece.Y])


def goals_of(tree: np.ndarray) -> np.ndarray:
    return np.asarray(tree[..., Piece.GOAL_X] + 1j * tree[..., Piece.GOAL_Y])


def spot_places(traits: np.ndarray, spots: np.ndarray) -> np.ndarray:
    _, log_distance, direction, *_ = spots.T
    return np.asarray(fovea(traits) + np.exp(log_distance + 1j * direction).cumsum())


def pixel_places(size: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(rows, columns) places of pixel centres in an image of `size` px."""
    places = (columns + 0.5) / size - 0.5 + 1j * ((rows[:, None] + 0.5) / size - 0.5)
    return np.asarray(places, np.complex64)


_ARCADE_LENGTH = 0.15


def has_both_arcades(traits: np.ndarray, tree: np.ndarray) -> bool:
    """Whether wide vessels from the disc pass both above and below the fovea."""
    if not len(tree):
        return False
    wide = tree[tree[:, Piece.LOG_WIDTH] >= np.median(tree[:, Piece.LOG_WIDTH])]
    # The disc is at 0 and the fovea at 1.
    places = (places_of(wide) - disc_centre(traits)) / (fovea(traits) - disc_centre(traits))
    across = places.imag[(places.real > 0.5) & (places.real < 1.3)]
    return bool(STEP * min(np.sum(across > 0.3), np.sum(across < -0.3)) >= _ARCADE_LENGTH)
