"""Following each vessel of a mask through its forks, its crossings and its small gaps."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from hpc_retina.tasks.segmentation.centrelines import Centrelines, trace_centrelines

TRACING_SIDE = 512
"""Masks are traced at this size. The lengths below are in its pixels."""
_MIN_TWIG, _MIN_SEGMENT, _DIRECTION_SPAN, _MAX_GAP = 4, 5, 9, 28
_WIDTH_SIGMA, _CURVE_SIGMA, _PROFILE_SIGMA = 2.5, 2.0, 6.0
_MAX_JOIN_COST = 1.5


@dataclass
class Stroke:
    """One vessel from end to end, with a point for each pixel of its length."""

    places: np.ndarray
    log_widths: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, points: slice) -> "Stroke":
        return Stroke(self.places[points], self.log_widths[points])


def find_strokes(vessels: np.ndarray) -> list[Stroke]:
    """The strokes of a bool mask of TRACING_SIDE px, in the coordinates of `anatomy`."""
    lines = trace_centrelines(vessels, _MIN_TWIG)
    segments = _segments(lines) if lines else []
    if not segments:
        return []
    # The blurred mask on a centreline gives its width to a fraction of a pixel.
    blurred = ndimage.gaussian_filter(vessels, _WIDTH_SIGMA, output=np.float32)

    def log_widths(pixels: np.ndarray) -> np.ndarray:
        level = blurred[pixels.imag.astype(int), pixels.real.astype(int)].clip(0.1, 0.995)
        return np.asarray(np.log(np.sqrt(8) * _WIDTH_SIGMA * special.erfinv(level) / TRACING_SIDE))

    pieces = [Stroke(segment, log_widths(segment)) for segment in segments]
    return [_smoothed(chain) for chain in _chains(pieces, _partners(pieces))]


def _segments(lines: Centrelines) -> list[np.ndarray]:
    """Each segment's pixels as complex numbers, less those that a junction has bent."""
    pixels = lines.pixels[:, 1] + 1j * lines.pixels[:, 0]
    spare = (np.diff(lines.ends) + 1 - _MIN_SEGMENT) // 2
    trims = np.where(lines.tips, 0, np.minimum(lines.radii + 1, spare.clip(1))).astype(int)
    spans = np.column_stack([lines.ends[:, 0] + trims[:, 0], lines.ends[:, 1] + 1 - trims[:, 1]])
    return [pixels[start:stop] for start, stop in spans.tolist() if stop - start >= _MIN_SEGMENT]


def _partners(segments: list[Stroke]) -> dict[int, int]:
    """Pair the ends that continue one another best. Segment n has the ends 2n and 2n + 1."""
    tails = [end[:_DIRECTION_SPAN] for segment in segments for end in (segment, segment[::-1])]
    places = np.array([tail.places[0] for tail in tails])
    outwards = places - np.array([tail.places[-1] for tail in tails])
    log_widths = np.array([tail.log_widths[-1] for tail in tails])
    near = KDTree(np.column_stack([places.real, places.imag]))
    first, second = near.query_pairs(_MAX_GAP, output_type="ndarray").T
    gaps = places[second] - places[first]
    bends = np.abs(np.angle(gaps * outwards[first].conj()))
    bends += np.abs(np.angle(-gaps * outwards[second].conj()))
    kinks = np.abs(np.angle(-outwards[first] * outwards[second].conj()))
    costs = np.maximum(kinks, bends * np.minimum(1, np.abs(gaps) / 8))
    costs += 0.7 * np.abs(log_widths[first] - log_widths[second]) + 0.6 * np.abs(gaps) / _MAX_GAP
    partners: dict[int, int] = {}
    chains = DisjointSet(range(len(segments)))
    for pair in np.argsort(costs, kind="stable")[: np.sum(costs < _MAX_JOIN_COST)]:
        one, other = int(first[pair]), int(second[pair])
        if one not in partners and other not in partners and chains.merge(one // 2, other // 2):
            partners |= {one: other, other: one}
    return partners


def _chains(segments: list[Stroke], partners: dict[int, int]) -> list[list[Stroke]]:
    chains, finished = [], set()
    for start in range(2 * len(segments)):
        if start in partners or start in finished:
            continue
        chain, entry = [], start
        while entry >= 0:
            chain.append(segments[entry // 2][:: -1 if entry % 2 else 1])
            far_end = entry ^ 1
            entry = partners.get(far_end, -1)
        finished.add(far_end)
        chains.append(chain)
    return chains


def _smoothed(chain: list[Stroke]) -> Stroke:
    pixels = np.concatenate([segment.places for segment in chain])
    along = arc_lengths(pixels)
    even = np.arange(0, along[-1] + 0.5)
    curve = ndimage.gaussian_filter1d(np.interp(even, along, pixels), _CURVE_SIGMA, mode="nearest")
    log_widths = np.interp(even, along, np.concatenate([segment.log_widths for segment in chain]))
    return Stroke((curve + 0.5 + 0.5j) / TRACING_SIDE - (0.5 + 0.5j), smooth_profile(log_widths))


def smooth_profile(values: np.ndarray) -> np.ndarray:
    """Smooth a quantity that is given for each pixel along a stroke."""
    return np.asarray(ndimage.gaussian_filter1d(values, _PROFILE_SIGMA))


def arc_lengths(places: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.abs(np.diff(places)).cumsum()])
