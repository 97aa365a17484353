"""The centrelines of a vessel mask, as segments between tips and junctions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from hpc_retina.metrics.segmentation import skeleton_of

_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1))
_OPPOSITE = [_STEPS.index((-down, -right)) for down, right in _STEPS]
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
    degrees = (neighbours >= 0).sum(axis=1)
    order, starts = map(np.array, _walk(neighbours, degrees))
    if not len(order):
        return None
    ends = np.column_stack([starts, np.append(starts[1:], len(order)) - 1])
    nodes = order[ends]
    radii = edge.query(pixels[nodes])[0] - 0.5
    return Centrelines(pixels[order], ends, nodes, degrees[nodes] == 1, radii)


def _neighbours(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(M, 8) the number of each pixel's neighbour at each of `_STEPS`, or -1.

    A diagonal one counts only if no corner joins the two.
    """
    numbers = np.full(np.add(shape, 2), -1, np.int32)
    rows, columns = pixels.T + 1
    numbers[rows, columns] = np.arange(len(pixels))
    found = {(down, right): numbers[rows + down, columns + right] for down, right in _STEPS}
    for down, right in _STEPS:
        if down and right:
            found[down, right][(found[down, 0] >= 0) | (found[0, right] >= 0)] = -1
    return np.column_stack(list(found.values()))


def _walk(neighbours: np.ndarray, degrees: np.ndarray) -> tuple[list[int], list[int]]:
    """Every chain of pixels from one tip or junction to the next, and then every closed ring.

    Returns their pixels, one chain after another, and the place where each chain starts.
    """
    # A bit for each step not yet taken. A list for each pixel would tax the garbage collector.
    untaken = np.packbits(neighbours >= 0, axis=1, bitorder="little").ravel().tolist()
    targets, passes_on = neighbours.ravel().tolist(), (degrees == 2).tolist()
    order: list[int] = []
    starts = []
    for start in np.argsort(degrees == 2, kind="stable").tolist():
        while untaken[start]:
            starts.append(len(order))
            order.append(here := start)
            while untaken[here]:
                step = untaken[here].bit_length() - 1
                untaken[here] ^= 1 << step
                here = targets[len(_STEPS) * here + step]
                untaken[here] ^= 1 << _OPPOSITE[step]
                order.append(here)
                if not passes_on[here]:
                    break
    return order, starts
