"""The centrelines of a vessel mask, as segments between tips and junctions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree
from skimage.morphology import skeletonize

_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1))
_SMOOTHING_PX = 2.0
"""Removes the pixel grid's staircase, which makes a slanted line up to 8% too long."""


@dataclass
class Segment:
    """A stretch of centreline with no junction between its two ends."""

    pixels: np.ndarray
    """(n, 2) rows and columns, in order."""
    end_nodes: np.ndarray
    """A number for each end. Segments that meet share it."""
    end_is_tip: np.ndarray
    end_radii: np.ndarray
    """The distance in pixels from each end to the edge of the mask."""

    @cached_property
    def distances(self) -> np.ndarray:
        """(n,) how far along the smoothed line each pixel lies."""
        line, reach = self.pixels.astype(float), min(int(3 * _SMOOTHING_PX), len(self.pixels) - 1)
        # Mirrored through its ends, the line keeps them in place and stays straight there.
        before, after = 2 * line[0] - line[reach:0:-1], 2 * line[-1] - line[-2 : -reach - 2 : -1]
        padded = np.concatenate([before, line, after])
        smooth = ndimage.gaussian_filter1d(padded, _SMOOTHING_PX, axis=0, radius=reach)
        steps = np.hypot(*np.diff(smooth[reach:-reach], axis=0).T)
        return np.concatenate([[0], steps.cumsum()])

    @property
    def length(self) -> float:
        return float(self.distances[-1])

    @property
    def chord(self) -> float:
        """The straight distance between the ends."""
        return float(np.hypot(*(self.pixels[-1] - self.pixels[0])))


def trace_centrelines(vessels: np.ndarray, min_twig: float) -> list[Segment]:
    """Skeletonise a bool mask, and drop twigs that leave their vessel by under `min_twig` px.

    A bump on a vessel's edge makes such a twig, and would count as a branch.
    """
    skeleton = skeletonize(vessels)
    if not skeleton.any():
        return []
    padded = np.pad(vessels, 1)
    edge = KDTree(np.argwhere(ndimage.binary_dilation(padded) & ~padded) - 1)
    segments = _segments_of(skeleton, edge)
    twigs = [segment for segment in segments if _is_twig(segment, min_twig)]
    for twig in twigs:
        skeleton[tuple(twig.pixels.T)] = False
        skeleton[tuple(twig.pixels[[0, -1]][~twig.end_is_tip].T)] = True
    return _segments_of(skeleton, edge) if twigs else segments


def count_junctions(segments: list[Segment]) -> int:
    """The places where three or more segments meet.

    Skeletonising splits a crossing into two forks. Forks whose vessels overlap are counted once.
    """
    if not segments:
        return 0
    ends = np.array([segment.end_nodes for segment in segments])
    internal = np.array([_is_inside_junction(segment) for segment in segments])
    size = ends.max() + 1
    links = sparse.coo_array((np.ones(internal.sum()), tuple(ends[internal].T)), (size, size))
    _, junction_of = sparse.csgraph.connected_components(links, directed=False)
    return int(np.count_nonzero(np.bincount(junction_of[ends[~internal]].ravel()) >= 3))


def _is_twig(segment: Segment, min_twig: float) -> bool:
    limit = min_twig + segment.end_radii[~segment.end_is_tip].sum()
    return bool(segment.end_is_tip.any() and segment.chord < limit and segment.length < limit)


def _is_inside_junction(segment: Segment) -> bool:
    return bool(not segment.end_is_tip.any() and segment.length <= segment.end_radii.sum() + 1)


def _segments_of(skeleton: np.ndarray, edge: KDTree) -> list[Segment]:
    pixels = np.argwhere(skeleton)
    neighbours = _neighbours(pixels, skeleton.shape)
    paths = _paths(neighbours)
    if not paths:
        return []
    ends = np.array([(path[0], path[-1]) for path in paths])
    tips = np.array([len(others) == 1 for others in neighbours])[ends]
    radii = edge.query(pixels[ends])[0] - 0.5
    return [
        Segment(pixels[path], *facts) for path, *facts in zip(paths, ends, tips, radii, strict=True)
    ]


def _neighbours(pixels: np.ndarray, shape: tuple[int, ...]) -> list[list[int]]:
    """Each pixel's neighbours by number. A diagonal one counts only if no corner joins the two."""
    numbers = np.full(np.add(shape, 2), -1, np.int32)
    rows, columns = pixels.T + 1
    numbers[rows, columns] = np.arange(len(pixels))
    neighbours: list[list[int]] = [[] for _ in pixels]
    for down, right in _STEPS:
        others = numbers[rows + down, columns + right]
        linked = others >= 0
        if down and right:
            linked &= (numbers[rows + down, columns] < 0) & (numbers[rows, columns + right] < 0)
        for pixel, other in zip(linked.nonzero()[0].tolist(), others[linked].tolist(), strict=True):
            neighbours[pixel].append(other)
    return neighbours


def _paths(neighbours: list[list[int]]) -> list[list[int]]:
    """Every chain of pixels from one tip or junction to the next, and then every closed ring."""
    unwalked = [list(others) for others in neighbours]
    paths = []
    for start in sorted(range(len(neighbours)), key=lambda pixel: len(neighbours[pixel]) == 2):
        while unwalked[start]:
            path = [start]
            while len(path) == 1 or (len(neighbours[path[-1]]) == 2 and unwalked[path[-1]]):
                following = unwalked[path[-1]].pop()
                unwalked[following].remove(path[-1])
                path.append(following)
            paths.append(path)
    return paths
