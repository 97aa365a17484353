"""Drawing an `Eye` at any size: the planes that the painter paints from, and their masks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpc_retina.nn.filters import sampling_weights
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    CONTRASTS,
    LESIONS,
    MAP_SIDE,
    STEP,
    WIDTHS,
    Eye,
    Piece,
    disc_centre,
    disc_distance,
    field_depth,
    fovea,
    pixel_places,
    places_of,
    spot_places,
    trait,
)

SHARP_PLANES, LANDMARKS = 7, 8
_CONTRAST_GAIN = 8


class Window(NamedTuple):
    """A square of `side` px, with its corner at `top` and `left`, in an image of `size` px."""

    size: int
    top: int
    left: int
    side: int

    @classmethod
    def whole(cls, size: int) -> "Window":
        return cls(size, 0, 0, size)

    def places(self, stride: int = 1) -> np.ndarray:
        steps = np.arange(0, self.side, stride) + (stride - 1) / 2
        return pixel_places(self.size, self.top + steps, self.left + steps)

    def pixels(self, places: np.ndarray) -> np.ndarray:
        """`places` as column + i row in the window."""
        corner = self.left + 0.5 + 1j * (self.top + 0.5)
        return np.asarray((places + 0.5 + 0.5j) * self.size - corner, np.complex64)

    def crop(self, planes: np.ndarray) -> np.ndarray:
        return planes[..., self.top : self.top + self.side, self.left : self.left + self.side]


class Drawing(NamedTuple):
    """An eye, drawn in a window."""

    sharp: np.ndarray
    """(SHARP_PLANES, side, side): the field of view, the vessels, the disc and the lesions."""
    landmarks: np.ndarray
    """(LANDMARKS, side / 2, side / 2): where in the eye each place is."""
    enlarging: np.ndarray
    """(2, side, MAP_SIDE): the weights that enlarge the maps' rows, and their columns."""
    masks: dict[str, np.ndarray]
    """`field` and the shapes in it. Each is set where its shape covers a pixel's centre."""


def draw(eye: Eye, window: Window, field: np.ndarray | None = None) -> Drawing:
    """`field` is a real photograph's field of view in the window. A sampled eye has its own."""
    places, traits = window.places(), eye.traits
    field = field_depth(traits, places) >= 0 if field is None else field
    vessels, darkness = draw_vessels(eye, window)
    inside_disc = (1 - disc_distance(traits, places)) * trait(traits, "disc_radius") * window.size
    disc = (inside_disc + 0.5).clip(0, 1)
    lesions, contrasts = draw_lesions(eye, window)
    red_lesions = np.maximum(contrasts[0], contrasts[1])
    sharp = np.stack(
        [field, vessels, darkness, disc, red_lesions, *contrasts[2:]], dtype=np.float32
    )
    shapes = {"vessels": vessels, "optic_disc": disc, **dict(zip(LESIONS, lesions, strict=True))}
    weights = _enlarging(window.size)
    return Drawing(
        sharp * field,
        landmarks(traits, window.places(2)),
        np.stack([weights[start : start + window.side] for start in (window.top, window.left)]),
        {"field": field} | {name: (shape >= 0.5) & field for name, shape in shapes.items()},
    )


@lru_cache(maxsize=4)
def _enlarging(size: int) -> np.ndarray:
    return sampling_weights(MAP_SIDE, 0, size, 2 * size).numpy()


def landmarks(traits: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Eight planes that say where `places` are, relative to the disc, the fovea and the rim."""
    from_disc, radii = places - disc_centre(traits), disc_distance(traits, places)
    from_fovea = np.abs(places - fovea(traits))
    direction = from_disc / (np.abs(from_disc) + trait(traits, "disc_radius"))
    planes = [
        direction.real,
        direction.imag,
        2 * np.exp(-0.5 * radii**2),
        2 * np.exp(-radii / 3),
        2 * np.exp(-0.5 * (from_fovea / 0.035) ** 2),
        2 * np.exp(-from_fovea / 0.15),
        2 * np.exp(-field_depth(traits, places).clip(0) / 0.03),
        2 * places.imag,
    ]
    return np.stack(planes, dtype=np.float32)


def draw_vessels(eye: Eye, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """How much of each pixel the vessels cover, and how much they darken it."""
    tree, ends = eye.tree, places_of(eye.tree)
    starts = ends - STEP * np.exp(1j * tree[:, Piece.HEADING])
    radii = np.exp(tree[:, Piece.LOG_WIDTH]).clip(*WIDTHS) / 2
    log_contrasts = tree[:, Piece.LOG_CONTRAST] + trait(eye.traits, "log_vessel_contrast")
    contrasts = np.exp(log_contrasts).clip(*CONTRASTS)
    return _draw_lines(starts, ends, radii, contrasts, window)


def draw_lesions(eye: Eye, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """For each of `LESIONS`, its coverage and its contrast. None lies on the disc."""
    planes = np.zeros((2, len(LESIONS), window.side, window.side), np.float32)
    places, (kinds, _, _, log_radii, log_contrasts) = (
        spot_places(eye.traits, eye.spots),
        eye.spots.T,
    )
    off_disc = disc_distance(eye.traits, places) > 1
    # The smallest spot still covers the centre of a pixel, and so is in its mask.
    radii = np.maximum(np.exp(log_radii), 0.72 / window.size)
    for kind in np.unique(kinds.astype(int)):
        chosen = off_disc & (kinds.astype(int) == kind)
        centres, contrasts = places[chosen], np.exp(log_contrasts[chosen])
        planes[:, kind] = _draw_lines(centres, centres, radii[chosen], contrasts, window)
    return planes[0], planes[1]


def _draw_lines(
    starts: np.ndarray, ends: np.ndarray, radii: np.ndarray, contrasts: np.ndarray, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Antialiased lines with round ends: their coverage, and their contrast as a rounded ridge."""
    side, starts, ends = window.side, window.pixels(starts), window.pixels(ends)
    middles, radii = (starts + ends) / 2, (radii * window.size).astype(np.float32)
    reaches = np.ceil(np.abs(ends - starts) / 2 + radii + 0.5).astype(int)
    from_centre = middles - (side - 1) / 2 * (1 + 1j)
    seen = np.maximum(np.abs(from_centre.real), np.abs(from_centre.imag)) < side / 2 + reaches
    coverage, ridges = np.zeros((2, side * side), np.float32)
    for reach in np.unique(reaches[seen]).tolist():  # lines of one reach are drawn together
        lines = np.flatnonzero(seen & (reaches == reach))[:, None]
        steps = np.arange(-reach, reach + 1, dtype=np.float32)
        pixels = middles[lines].round() + (steps + 1j * steps[:, None]).ravel()
        offsets, spans = pixels - starts[lines], ends[lines] - starts[lines]
        along = (offsets * spans.conj()).real / (np.abs(spans) ** 2 + 1e-9)
        distances = np.abs(offsets - along.clip(0, 1) * spans)
        covered = (radii[lines] + 0.5 - distances).clip(0, 1)
        ridge = covered * (1 - 0.6 * (distances / (radii[lines] + 0.5)) ** 2) * contrasts[lines]
        rows, columns = pixels.imag.astype(int), pixels.real.astype(int)
        keep = (covered > 0) & (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
        flat = (rows * side + columns)[keep]
        np.maximum.at(coverage, flat, covered[keep])
        np.maximum.at(ridges, flat, _CONTRAST_GAIN * ridge[keep].astype(np.float32))
    return coverage.reshape(side, side), ridges.reshape(side, side)
