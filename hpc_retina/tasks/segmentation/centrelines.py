"""The centrelines of a vessel mask, as segments between tips and junctions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from hpc_retina.metrics.segmentation import skeleton_of

_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1))
_SMOOTHING_PX = 2
"""Removes the pixel grid's staircase, which makes a slanted line up to 8% too long."""


@dataclass
class Centrelines:
    """N segments, each a chain of pixels with no junction between its two ends."""

    pixels: np.ndarray
    """(M, 2) rows and columns of all segments, one segment after another."""
    ends: np.ndarray
    """(N, 2) the places in `pixels` of each segment's first and last pixel."""
    nodes: np.ndarray
    """(N, 2) a number for each end. Segments that meet share it."""
    tips: np.ndarray
    """(N, 2) whether an end is free."""
    radii: np.ndarray
    """(N, 2) the distance in pixels from each end to the edge of the mask."""

    @cached_property
    def segment_of(self) -> np.ndarray:
        """(M,) the segment that each pixel belongs to."""
        return np.repeat(np.arange(len(self.ends)), np.diff(self.ends)[:, 0] + 1)

    @cached_property
    def chords(self) -> np.ndarray:
        """(N,) the straight distance between each segment's ends."""
        return np.asarray(np.hypot(*np.diff(self.pixels[self.ends], axis=1)[:, 0].T))

    @cached_property
    def steps(self) -> np.ndarray:
        """(M,) the length of smoothed centreline that each pixel stands for."""
        first, last = self.ends[self.segment_of].T
        offsets = np.arange(-3 * _SMOOTHING_PX, 3 * _SMOOTHING_PX + 1)[:, None]
        wanted = np.arange(len(self.pixels)) + offsets
        # Mirrored through its ends, a segment keeps them in place and stays straight there.
        pivots = wanted.clip(first, last)
        window = 2 * self.pixels[pivots] - self.pixels[(2 * pivots - wanted).clip(first, last)]
        weights = np.exp(-0.5 * (offsets[:, 0] / _SMOOTHING_PX) ** 2)
        smooth = np.tensordot(weights / weights.sum(), window, 1)
        links = np.hypot(*np.diff(smooth, axis=0).T) * (np.diff(self.segment_of) == 0)
        return np.asarray(np.pad(links, (1, 0)) + np.pad(links, (0, 1))) / 2

    @cached_property
    def lengths(self) -> np.ndarray:
        """(N,) each segment's length along its smoothed centreline."""
        return np.bincount(self.segment_of, self.steps)

    def shorter_than(self, limits: np.ndarray) -> np.ndarray:
        """(N,) a quick test, for limits of a few pixels: a loop has a short chord, and is long."""
        return np.asarray(np.maximum(self.chords, np.diff(self.ends)[:, 0] / np.sqrt(2)) < limits)

    def count_junctions(self) -> int:
        """The places where three or more segments meet.

        Skeletonising splits a crossing into two forks. Forks whose vessels overlap count once.
        """
        inner = ~self.tips.any(axis=1) & self.shorter_than(self.radii.sum(axis=1) + 1)
        size = self.nodes.max() + 1
        links = sparse.coo_array((np.ones(inner.sum()), tuple(self.nodes[inner].T)), (size, size))
        _, junction_of = sparse.csgraph.connected_components(links, directed=False)
        return int(np.count_nonzero(np.bincount(junction_of[self.nodes[~inner]].ravel()) >= 3))


def trace_centrelines(vessels: np.ndarray, min_twig: float) -> Centrelines | None:
    """Skeletonise a bool mask, and drop twigs that leave their vessel by under `min_twig` px.

    A bump on a vessel's edge makes such a twig, and would count as a branch. None if no
    centreline is left.
    """
    skeleton, padded = skeleton_of(vessels), np.pad(vessels, 2)
    beside = padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    edge = KDTree(np.argwhere(beside & ~padded[1:-1, 1:-1]) - 1, balanced_tree=False)
    if not (lines := _centrelines_of(skeleton, edge)):
        return None
    limits = min_twig + (lines.radii * ~lines.tips).sum(axis=1)
    twigs = lines.tips.any(axis=1) & lines.shorter_than(limits)
    skeleton[tuple(lines.pixels[twigs[lines.segment_of]].T)] = False
    skeleton[tuple(lines.pixels[lines.ends[~lines.tips]].T)] = True
    return _centrelines_of(skeleton, edge)


def _centrelines_of(skeleton: np.ndarray, edge: KDTree) -> Centrelines | None:
    pixels = np.argwhere(skeleton)
    neighbours = _neighbours(pixels, skeleton.shape)
    degrees = np.array([len(others) for others in neighbours])
    if not (paths := _walk(neighbours, degrees.tolist())):
        return None
    order, counts = np.concatenate(paths), np.array([len(path) for path in paths])
    ends = np.column_stack([counts.cumsum() - counts, counts.cumsum() - 1])
    nodes = order[ends]
    radii = edge.query(pixels[nodes])[0] - 0.5
    return Centrelines(pixels[order], ends, nodes, degrees[nodes] == 1, radii)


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


def _walk(neighbours: list[list[int]], degrees: list[int]) -> list[list[int]]:
    """Every chain of pixels from one tip or junction to the next, and then every closed ring.

    It empties `neighbours`.
    """
    paths = []
    for start in np.argsort(np.equal(degrees, 2), kind="stable").tolist():
        while neighbours[start]:
            path, here = [start], start
            while neighbours[here]:
                previous, here = here, neighbours[here].pop()
                neighbours[here].remove(previous)
                path.append(here)
                if degrees[here] != 2:
                    break
            paths.append(path)
    return paths
