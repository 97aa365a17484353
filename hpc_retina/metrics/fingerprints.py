"""Fingerprints: short codes by which one photograph is recognised under two names.

All fundus photographs share their coarse layout, so an ordinary perceptual hash confuses them. A
fingerprint instead describes local contrast at middle frequencies, which the vessel tree decides.
It has two halves of 256 bits, each written as 64 hex digits:

- The *upright code* holds signs of DCT coefficients. It survives resizing and recompression.
- The *turned code* stays the same when the photograph is turned, by any angle.

Mirroring only inverts known bits of either half. Older sets and OCT scans have only the first.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage, special

BITS = 256
DIGITS = BITS // 4

_GRID = 64
_MIN_DETAIL = 0.12
"""Mean local contrast, in grey levels, below which rounding would decide the bits."""

_BY_FREQUENCY = np.argsort(np.hypot(*np.indices((_GRID, _GRID))), axis=None, stable=True)
_VESSEL_BAND = _BY_FREQUENCY[60:252]
_COLOUR_BAND = _BY_FREQUENCY[10:74]

_RINGS = 32
_SPOKES = 128
_REACH = 0.8
"""The share of the field's radius that the turned code uses. Cameras often cut off the rest."""
_MIN_WAVENUMBER = 6

Plane = NDArray[np.float32]


def _mirror_masks() -> tuple[list[NDArray[np.bool_]], list[NDArray[np.bool_]]]:
    down, across = np.divmod(np.concatenate([_VESSEL_BAND, _COLOUR_BAND]), _GRID)
    unchanged = np.zeros(BITS, bool)
    upright = [unchanged, across % 2 == 1, down % 2 == 1, (across + down) % 2 == 1]
    return upright, [unchanged, np.arange(BITS) >= BITS // 2]


UPRIGHT_MIRRORS, TURNED_MIRRORS = _mirror_masks()
"""For each way to mirror a photograph, and for none, the bits of that code which it inverts."""


def fingerprint(image: NDArray[np.uint8], fov: NDArray[np.bool_]) -> str:
    """128 hex digits for a cropped (H, W, 3) photograph; empty for a featureless one."""
    if not fov.any():
        return ""
    box = tuple(slice(at[0], at[-1] + 1) for at in map(np.flatnonzero, (fov.any(1), fov.any(0))))
    inside = _on_grid(fov[box]) > 0.99
    red, green, blue = (_on_grid(image[box][..., channel]) for channel in range(3))

    def local_mean(values: Plane, sigma: float) -> Plane:
        blur = _gaussian(sigma)
        weight, total = blur @ np.stack([inside, values * inside]) @ blur.T
        return np.asarray(total / (weight + 1e-6))

    # The rim looks alike in every photograph from one camera, so it is faded out.
    taper = np.clip((ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1] - 2) / 4, 0, 1)
    detail = local_mean(green, 0.7) - local_mean(green, 1.4)
    if not taper.any() or np.average(np.abs(detail), weights=taper) < _MIN_DETAIL:
        return ""
    # Levelling the contrast keeps the optic disc, or one reflection, from deciding every bit.
    vessels = detail / (np.sqrt(local_mean(detail**2, 2.5)) + _MIN_DETAIL) * taper
    # In a hazy photograph the finest detail is dirt on the lens, which is white and cancels here.
    redness = red - blue
    colour = (redness - local_mean(redness, 4)) * taper
    upright = [fft.dctn(vessels).ravel()[_VESSEL_BAND], fft.dctn(colour).ravel()[_COLOUR_BAND]]
    turned = _turn_invariants(_on_rings(vessels, fov[box]))
    return np.packbits(np.concatenate([*upright, turned]) > 0).tobytes().hex()


def _on_rings(plane: Plane, fov: NDArray[np.bool_]) -> Plane:
    """`plane`, which spans the same box as `fov`, on (rings, spokes) around the field's centre."""
    y, x, radius = _circle(fov)
    points = np.array([y, x])[:, None, None] + _REACH * radius * _unit_rings()
    on_grid = points * _GRID / np.array(fov.shape)[:, None, None] - 0.5
    return np.asarray(ndimage.map_coordinates(plane, on_grid, order=1))


def _circle(fov: NDArray[np.bool_]) -> tuple[float, float, float]:
    """Centre (y, x) and radius of a field that fills its box, and may be cut flat on any side."""
    height, width = fov.shape
    left, right = fov.argmax(axis=1), width - fov[:, ::-1].argmax(axis=1)
    ys, xs = np.tile(np.arange(height) + 0.5, 2), np.concatenate([left, right])
    curved = (xs > 0) & (xs < width)
    if curved.sum() < height / 4:
        return height / 2, width / 2, max(height, width) / 2
    ys, xs = ys[curved], xs[curved]
    terms = np.column_stack([2 * ys, 2 * xs, np.ones(len(xs))])
    y, x, rest = np.linalg.lstsq(terms, ys**2 + xs**2)[0]
    return y, x, min(np.sqrt(rest + y**2 + x**2), max(height, width) / 2)


def _turn_invariants(rings: Plane) -> NDArray[np.float64]:
    """256 numbers that do not change when `rings` is turned. Mirroring negates the second half.

    Turning by an angle multiplies each Fourier-Bessel coefficient of angular order m by
    exp(i m angle). That factor cancels in the product of one with the conjugate of another.
    """
    orders, weights = _bessel_pairs()
    first, second = (weights * fft.rfft(rings).T[orders]).sum(axis=-1)
    products = first * second.conj()
    return np.concatenate([products.real, products.imag])


@cache
def _bessel_pairs() -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The 128 coarsest pairs of neighbouring modes: their orders, and (2, 128, rings) weights."""
    pairs = [
        (zeros[n + 1], zeros[n], order)
        for order in range(1, _RINGS)
        for zeros in [special.jn_zeros(order, 16)]
        for n in range(len(zeros) - 1)
        if zeros[n] >= _MIN_WAVENUMBER
    ]
    coarsest = np.array(sorted(pairs)[: BITS // 2]).T
    wavenumbers, orders = coarsest[:2, :, None], coarsest[2].astype(np.intp)
    radii = (np.arange(_RINGS) + 0.5) / _RINGS
    return orders, special.jv(orders[:, None], wavenumbers * radii) * radii


@cache
def _unit_rings() -> NDArray[np.float64]:
    radii, angles = (np.arange(_RINGS) + 0.5) / _RINGS, np.arange(_SPOKES) * 2 * np.pi / _SPOKES
    return np.stack([np.outer(radii, np.sin(angles)), np.outer(radii, np.cos(angles))])


@cache
def _gaussian(sigma: float) -> Plane:
    """A blur as a matrix, which at this size is several times quicker than a filter."""
    return np.asarray(ndimage.gaussian_filter1d(np.eye(_GRID, dtype=np.float32), sigma, axis=0))


def _on_grid(plane: NDArray[np.uint8] | NDArray[np.bool_]) -> Plane:
    image = Image.fromarray(plane.astype(np.float32))
    return np.asarray(image.resize((_GRID, _GRID), Image.Resampling.HAMMING))
