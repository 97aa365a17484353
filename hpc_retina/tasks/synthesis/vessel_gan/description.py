"""Describing a real photograph and its masks as a `TracedEye`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from hpc_retina.nn.filters import shrink, smooth, stretch
from hpc_retina.store.resampling import resize_mask
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    CONTRASTS,
    DARK_LEVEL,
    DENSITY_GAIN,
    DENSITY_SIGMA,
    LESIONS,
    MAP_SIDE,
    MAX_SPOTS,
    SPOT,
    STEP,
    TRAITS,
    UNCUT,
    Piece,
    TracedEye,
    has_both_arcades,
    pixel_places,
    places_of,
)
from hpc_retina.tasks.synthesis.vessel_gan.strokes import TRACING_SIDE, find_strokes
from hpc_retina.tasks.synthesis.vessel_gan.tracing import root_strokes
from hpc_retina.tasks.synthesis.vessel_gan.vessels import tree_arrays

_MIN_DISC_RADIUS, _MAX_DISC_LOG_ASPECT = 0.04, 0.3
"""A smaller or narrower disc is a part of one that a segmenter has half missed."""


class Look(NamedTuple):
    """How a kind of lesion stands out from the retina around it."""

    sign: int
    """1 if it is darker, and -1 if it is brighter."""
    surroundings: float
    """The sigma of the mean that it is compared with."""
    least_contrast: float
    """In multiples of the eye's own texture. A segmenter marks fainter spots as often in healthy
    eyes as in diseased ones."""


_LOOKS = Look(1, 0.008, 10), Look(1, 0.02, 8), Look(-1, 0.012, 10), Look(-1, 0.02, 12)


def describe(
    picture: np.ndarray, field: np.ndarray, masks: Mapping[str, np.ndarray]
) -> TracedEye | None:
    """A uint8 (S, S, 3) photograph with its bool field of view, and its masks at TRACING_SIDE px.

    None unless it has an optic disc, and both arcades can be followed from there.
    """
    disc = disc_traits(masks["optic_disc"])
    if not disc or not field.any():
        return None
    if mirrored := disc["disc_x"] > 0:
        picture, field, disc["disc_x"] = picture[:, ::-1], field[:, ::-1], -disc["disc_x"]
        masks = {name: mask[:, ::-1] for name, mask in masks.items()}
    centre = complex(disc["disc_x"], disc["disc_y"])
    level = np.log((picture.astype(np.float32) + DARK_LEVEL) / 255).transpose(2, 0, 1)
    marked = resize_mask(np.logical_or.reduce(list(masks.values())), len(field), "vessels")
    bare = ndimage.binary_erosion(field & ~marked)
    darkness = _local_mean(level[1:2], bare, 0.012)[0] - level[1]
    radius = disc["disc_radius"]
    trunks, loose = root_strokes(find_strokes(masks["vessels"]), darkness, centre, radius)
    if not trunks or not bare.any():
        return None
    vessels, contrast = tree_arrays(trunks, loose, centre, radius)
    grown = vessels["tree"][vessels["tree"][:, Piece.TIME] >= 0]
    background = _local_mean(level, bare, 0.016, MAP_SIDE)
    maps = np.concatenate([background, vessel_density(grown)[None]])
    values = {
        **disc,
        **_cuts(field),
        **_colour_traits(level, bare, background, resize_mask(masks["optic_disc"], len(field))),
        **tree_traits(grown, centre, maps[1], maps[3]),
        "log_vessel_contrast": contrast,
    }
    macula = centre + values["fovea_distance"] * np.exp(1j * values["fovea_angle"])
    texture = (math.exp(values["log_texture"]) + math.exp(values["log_grain"])) / 2
    spots = _chain_spots(_cover_lesions(masks, level[1:2], bare, texture), macula)
    values["log_spots"] = math.log(len(spots) + 0.7)
    traits = np.array([values[name] for name in TRAITS])
    if not has_both_arcades(traits, grown):
        return None
    return TracedEye(traits, maps, spots=spots, mirrored=np.array(mirrored), **vessels)


def disc_traits(mask: np.ndarray) -> dict[str, float]:
    """The ellipse that fits the largest piece of the mask. Empty if that is no credible disc."""
    pieces, count = ndimage.label(mask)
    if not count:
        return {}
    pixels = np.argwhere(pieces == 1 + np.bincount(pieces[mask])[1:].argmax())
    (y, x), radii = (pixels.mean(0) + 0.5) / len(mask) - 0.5, 2 * pixels.std(0) / len(mask)
    radius = math.sqrt(radii.prod())
    if not _MIN_DISC_RADIUS < radius < TRAITS["disc_radius"].high:
        return {}
    aspect = math.log(radii[0] / radii[1])
    if abs(aspect) > _MAX_DISC_LOG_ASPECT:
        return {}
    return {"disc_x": x, "disc_y": y, "disc_radius": radius, "disc_log_aspect": aspect}


def _cuts(field: np.ndarray) -> dict[str, float]:
    rows = np.flatnonzero(field.any(1))
    cuts = {"top_cut": rows[0], "bottom_cut": len(field) - 1 - rows[-1]}
    return {
        name: cut / len(field) if cut > len(field) / 100 else UNCUT for name, cut in cuts.items()
    }


def _local_mean(
    planes: np.ndarray, known: np.ndarray, sigma: float, side: int | None = None
) -> np.ndarray:
    """Gaussian means of (C, S, S) over the `known` pixels, at `side` px. Wider means fill holes."""
    weights = torch.from_numpy(np.array(known[None], np.float32))
    sums = torch.cat([torch.from_numpy(planes.copy()) * weights, weights])
    sums = shrink(sums, side) if side else sums
    width = sums.shape[-1]
    total = sum(smooth(sums, sigma * width * 3**level) * 0.03**level for level in range(3))
    total = total + 1e-6 * sums.mean((1, 2), keepdim=True)
    return np.asarray((total[:-1] / total[-1:].clamp_min(1e-12)).numpy())


def _colour_traits(
    level: np.ndarray, bare: np.ndarray, background: np.ndarray, disc: np.ndarray
) -> dict[str, float]:
    """The colour of the bare retina, the strength of its texture, and the disc's brightness."""
    red, green, blue = level[:, bare].mean(1)
    fine, coarse = (_local_mean(level[:2], bare, sigma) for sigma in (0.004, 0.016))
    red_texture, texture = np.abs(fine - coarse)[:, bare].mean(1)
    grain = np.abs(level[1] - fine[1])[bare].mean()
    around = stretch(torch.from_numpy(background[:2]), len(bare)).numpy()
    disc_red, disc_green = (level[:2] - around)[:, disc].mean(1)
    return {
        "log_red": red,
        "log_green_to_red": green - red,
        "log_blue_to_green": blue - green,
        "log_grain": math.log(grain + 1e-3),
        "log_texture": math.log(texture + 1e-3),
        "log_red_texture": math.log(red_texture + 1e-3),
        "disc_red": disc_red,
        "disc_green": disc_green,
    }


def tree_traits(
    tree: np.ndarray, disc: complex, green: np.ndarray, density: np.ndarray
) -> dict[str, float]:
    """The size of a tree, and the fovea's place, from maps of green and of `vessel_density`."""
    to_fovea = _find_fovea(np.stack([green, density]), disc) - disc
    return {
        "fovea_distance": abs(to_fovea),
        "fovea_angle": float(np.angle(to_fovea)),
        "log_vessel_width": tree[:, Piece.LOG_WIDTH].mean(),
        "vessel_length": STEP * len(tree),
    }


def vessel_density(tree: np.ndarray) -> np.ndarray:
    places, areas = places_of(tree), STEP * np.exp(tree[:, Piece.LOG_WIDTH]) * MAP_SIDE**2
    edges = np.linspace(-0.5, 0.5, MAP_SIDE + 1)
    density = np.histogram2d(places.imag, places.real, [edges, edges], weights=areas)[0]
    return np.asarray(DENSITY_GAIN * ndimage.gaussian_filter(density, DENSITY_SIGMA * MAP_SIDE))


def _find_fovea(maps: np.ndarray, disc: complex) -> complex:
    """The dark patch without vessels that lies about where a fovea does, seen from the disc."""
    side = 4 * MAP_SIDE
    green, density = stretch(torch.from_numpy(maps).float(), side).numpy()
    hollow = ndimage.gaussian_filter(green, 0.07 * side) - green
    places = pixel_places(side, np.arange(side), np.arange(side))
    distance, angle = np.abs(places - disc), np.angle(places - disc)
    surprise = ((distance - 0.34) / 0.08) ** 2 + ((angle - 0.1) / 0.25) ** 2
    likeness = hollow / 0.02 - 8 * density - surprise / 2
    return complex(places.flat[likeness.argmax()])


def _cover_lesions(
    masks: Mapping[str, np.ndarray], green: np.ndarray, bare: np.ndarray, texture: float
) -> list[tuple[int, complex, float, float]]:
    """Round spots that cover the lesions: each one's kind, place, radius and contrast."""
    spots = []
    nearest = np.arange(TRACING_SIDE) * len(bare) // TRACING_SIDE
    for kind, (name, look) in enumerate(zip(LESIONS, _LOOKS, strict=True)):
        if name not in masks or not masks[name].any():
            continue
        standing_out = look.sign * (_local_mean(green, bare, look.surroundings) - green)[0]
        regions, _ = ndimage.label(masks[name], np.ones((3, 3)))
        for number, (down, across) in enumerate(ndimage.find_objects(regions), 1):
            region = regions[down, across] == number
            contrasts = standing_out[np.ix_(nearest[down], nearest[across])]
            if contrasts[region].max() < look.least_contrast * texture:
                continue
            places = pixel_places(TRACING_SIDE, np.r_[down], np.r_[across])
            depths = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1] / TRACING_SIDE
            uncovered = region.copy()
            while uncovered.sum() > 0.15 * region.sum():
                deepest = (depths * uncovered).argmax()
                inside = np.abs(places - places.flat[deepest]) <= depths.flat[deepest]
                contrast = np.quantile(contrasts[inside & region], 0.75).clip(*CONTRASTS)
                spots.append((kind, places.flat[deepest], depths.flat[deepest], contrast))
                uncovered &= ~inside
    return sorted(spots, key=lambda spot: -spot[2] * spot[3])[:MAX_SPOTS]


def _chain_spots(spots: list[tuple[int, complex, float, float]], start: complex) -> np.ndarray:
    """Rows of `SPOT`: the most striking spot first, and then always the nearest that is left."""
    rows, places = np.empty((len(spots), len(SPOT))), np.array([spot[1] for spot in spots])
    waiting, chosen = np.ones(len(spots), bool), 0
    for row in rows:
        kind, place, radius, contrast = spots[chosen]
        move = place - start
        row[:] = kind + 0.5, math.log(abs(move) + 1e-4), np.angle(move), *np.log([radius, contrast])
        waiting[chosen], start = False, place
        chosen = int(np.where(waiting, np.abs(places - place), np.inf).argmin())
    return rows
