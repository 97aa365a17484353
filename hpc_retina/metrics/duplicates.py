"""Recognise one photograph under two names, at another resolution or JPEG quality.

All fundus photographs share their coarse layout, so an ordinary perceptual hash confuses them.
A fingerprint instead holds the signs of middle frequencies, mostly of local contrast, which the
vessel tree decides. Mirrored, rotated and differently framed copies are not recognised.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage

BITS = 256
MAX_DISTANCE = 42
"""Fingerprints that differ in at most this many bits are of one photograph."""

_GRID = 64
_MIN_DETAIL = 0.12
"""Mean local contrast, in grey levels, below which rounding would decide the bits."""
_LOOKUPS = 128
_KEY_BITS = 16

_BY_FREQUENCY = np.argsort(np.hypot(*np.indices((_GRID, _GRID))), axis=None, stable=True)
_VESSEL_BAND = _BY_FREQUENCY[60:252]
_COLOUR_BAND = _BY_FREQUENCY[10:74]

Indices = NDArray[np.intp]


def fingerprint(image: NDArray[np.uint8], fov: NDArray[np.bool_]) -> str:
    """64 hex digits for a cropped (H, W, 3) photograph; empty for a featureless one."""
    if not fov.any():
        return ""
    box = tuple(slice(at[0], at[-1] + 1) for at in map(np.flatnonzero, (fov.any(1), fov.any(0))))
    inside = _on_grid(fov[box]) > 0.99
    red, green, blue = (_on_grid(image[box][..., channel]) for channel in range(3))

    def local_mean(values: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
        blur = _gaussian(sigma)
        weight, total = blur @ np.stack([inside, values * inside]) @ blur.T
        return np.asarray(total / (weight + 1e-6))

    # The rim looks alike in every photograph from one camera, so it is faded out.
    taper = np.clip((ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1] - 2) / 4, 0, 1)
    detail = local_mean(green, 0.7) - local_mean(green, 1.4)
    if not taper.any() or np.average(np.abs(detail), weights=taper) < _MIN_DETAIL:
        return ""
    # Levelling the contrast keeps the optic disc, or one reflection, from deciding every bit.
    levelled = detail / (np.sqrt(local_mean(detail**2, 2.5)) + _MIN_DETAIL)
    vessels = fft.dctn(levelled * taper).ravel()[_VESSEL_BAND]
    # In a hazy photograph the finest detail is dirt on the lens, which is white and cancels here.
    redness = red - blue
    colour = fft.dctn((redness - local_mean(redness, 4)) * taper).ravel()[_COLOUR_BAND]
    return np.packbits(np.concatenate([vessels, colour]) > 0).tobytes().hex()


def earlier_copies(fingerprints: Iterable[str]) -> dict[int, int]:
    """For each position that repeats an earlier photograph, the first such position."""
    texts = list(fingerprints)
    firsts: dict[str, int] = {}
    for position, text in enumerate(texts):
        firsts.setdefault(text, position)
    # Exact copies are compared once, or a thousand of one file would make a million pairs.
    distinct, codes = _unpack(firsts)
    positions = np.array(list(firsts.values()), dtype=np.intp)[distinct]
    earliest = np.arange(len(texts))
    for first, second in _close_pairs(codes, codes):
        np.minimum.at(earliest, positions[first], positions[second])
    originals = {at: int(earliest[firsts[text]]) for at, text in enumerate(texts) if text}
    return {at: original for at, original in originals.items() if original != at}


def matches_any(fingerprints: Iterable[str], known: Iterable[str]) -> NDArray[np.bool_]:
    """For each fingerprint, whether one of `known` is of the same photograph."""
    queries = list(fingerprints)
    positions, codes = _unpack(queries)
    matched = np.zeros(len(queries), dtype=bool)
    for found, _ in _close_pairs(codes, _unpack(set(known))[1]):
        matched[positions[found]] = True
    return matched


@cache
def _gaussian(sigma: float) -> NDArray[np.float32]:
    """As a matrix, which at this size is several times quicker than a filter."""
    return np.asarray(ndimage.gaussian_filter1d(np.eye(_GRID, dtype=np.float32), sigma, axis=0))


def _on_grid(plane: NDArray[np.uint8] | NDArray[np.bool_]) -> NDArray[np.float32]:
    image = Image.fromarray(plane.astype(np.float32))
    return np.asarray(image.resize((_GRID, _GRID), Image.Resampling.HAMMING))


def _unpack(fingerprints: Iterable[str]) -> tuple[Indices, NDArray[np.uint64]]:
    """The positions of the fingerprints that are not empty, and their bits as (4, n) words."""
    texts = list(fingerprints)
    words = np.frombuffer(bytes.fromhex("".join(texts)), dtype=np.uint64)
    return np.flatnonzero([bool(text) for text in texts]), words.reshape(-1, BITS // 64).T.copy()


def _close_pairs(
    queries: NDArray[np.uint64], known: NDArray[np.uint64]
) -> Iterator[tuple[Indices, Indices]]:
    """Batches of matching (query, known) indices, with repeats.

    Only codes that agree on a random sample of bits are compared (Indyk and Motwani, 1998). Over
    all the samples, a pair 32 bits apart is missed once in a million, one at the limit once in 900.
    """
    rng = np.random.default_rng(0)
    for _ in range(_LOOKUPS):
        bits = rng.choice(BITS, _KEY_BITS, replace=False)
        known_keys = _keys(known, bits)
        order = np.argsort(known_keys, stable=True)
        sizes = np.bincount(known_keys, minlength=2**_KEY_BITS)
        keys = _keys(queries, bits)
        active = np.argsort(keys, stable=True)  # In key order, so that memory is read in order.
        stop = np.cumsum(sizes)[keys[active]]
        cursor = stop - sizes[keys[active]]
        ours, theirs = queries.take(active, axis=1), known.take(order, axis=1)
        rows = np.arange(len(active))
        while len(rows := rows[cursor[rows] < stop[rows]]):
            differing = ours.take(rows, axis=1) ^ theirs.take(cursor[rows], axis=1)
            close = rows[np.bitwise_count(differing).sum(axis=0, dtype=np.uint16) <= MAX_DISTANCE]
            yield active[close], order[cursor[close]]
            cursor[rows] += 1


def _keys(codes: NDArray[np.uint64], bits: NDArray[np.int64]) -> NDArray[np.uint16]:
    keys = np.zeros(codes.shape[1], dtype=np.uint16)
    for bit in bits.tolist():
        keys = keys << 1 | (codes[bit // 64] >> bit % 64).astype(np.uint16) & 1
    return keys
