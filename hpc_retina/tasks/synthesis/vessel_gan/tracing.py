"""Rooting the strokes of a real eye in its optic disc: which vessel is a branch of which."""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    CONTRASTS,
    MAX_TRUNKS,
    STEP,
)
from hpc_retina.tasks.synthesis.vessel_gan.strokes import (
    TRACING_SIDE,
    Stroke,
    arc_lengths,
    smooth_profile,
)
from hpc_retina.tasks.synthesis.vessel_gan.vessels import Vessel, wrapped

_DISC = -1
"""The parent of a trunk."""
_MAX_OFFSET = 1.2
_MIN_GAP, _MAX_GAP = 0.025, 0.11
"""The gap that a stroke may be joined across. A longer stroke may bridge more."""
_STRIDE = 3
_MAX_KINK = 0.9


class Link(NamedTuple):
    """A way to root a stroke: its first or last point joins `parent` near `place`."""

    cost: float
    stroke: int
    reverse: bool
    parent: int
    place: complex = 0j


def root_strokes(
    strokes: list[Stroke], darkness: np.ndarray, disc: complex, radius: float
) -> tuple[list[Vessel], list[Vessel]]:
    """The trunks with their branches, and the vessels that could not be traced back to the disc.

    `darkness` is an image of the vessels' contrast.
    """
    strokes = [part for stroke in strokes for part in _split_at_disc(stroke, disc, radius)]
    links = _links(strokes, disc, radius) if strokes else {}
    rooted: dict[int, Vessel] = {}
    trunks: list[Vessel] = []
    queue = sorted(links.get(_DISC, []))
    while queue:  # Prim's algorithm: the surest link is made first
        link = heapq.heappop(queue)
        if link.stroke in rooted or (link.parent == _DISC and len(trunks) == MAX_TRUNKS):
            continue
        stroke = strokes[link.stroke][:: -1 if link.reverse else 1]
        if link.parent != _DISC:
            vessel = _join(rooted[link.parent], stroke, link.place, darkness)
        elif vessel := _in_pieces(stroke, link.place, darkness):
            trunks.append(vessel)
        if vessel:
            rooted[link.stroke] = vessel
            for onward in links[link.stroke]:
                heapq.heappush(queue, onward)
    others = (stroke for number, stroke in enumerate(strokes) if number not in rooted)
    loose = (_in_pieces(stroke, stroke.places[0], darkness) for stroke in others)
    return trunks, [vessel for vessel in loose if vessel]


def _split_at_disc(stroke: Stroke, disc: complex, radius: float) -> list[Stroke]:
    """A stroke that crosses the disc is two vessels that leave it in opposite directions."""
    distances = np.abs(stroke.places - disc)
    nearest = int(distances.argmin())
    crosses = distances[nearest] < radius and min(distances[[0, -1]]) > distances[nearest] + STEP
    parts = [stroke[: nearest + 1], stroke[nearest:]] if crosses else [stroke]
    return [part for part in parts if len(part) >= STEP * TRACING_SIDE]


def _links(strokes: list[Stroke], disc: complex, radius: float) -> dict[int, list[Link]]:
    """Every plausible link, by its parent."""
    points = [stroke[::_STRIDE] for stroke in strokes]
    places = np.concatenate([stroke.places for stroke in points])
    log_widths = np.concatenate([stroke.log_widths for stroke in points])
    owners = np.repeat(np.arange(len(points)), [len(stroke) for stroke in points])
    search = KDTree(np.column_stack([places.real, places.imag]))
    links = defaultdict(list)
    for number, whole in enumerate(strokes):
        reach = min(_MAX_GAP, _MIN_GAP + 0.4 * len(whole) / TRACING_SIDE)
        for reverse in (False, True):
            stroke = whole[:: -1 if reverse else 1]
            root, tip, backwards = *stroke.places[[0, -1]], stroke.places[0] - stroke.places[:9][-1]
            # A vessel runs away from the disc, and narrows.
            inwards = (abs(root - disc) - abs(tip - disc)) * TRACING_SIDE / len(stroke)
            doubt = 0.04 * (1 + inwards) + 0.02 * (stroke.log_widths[-1] - stroke.log_widths[0])
            if (outside := abs(root - disc) - _MAX_OFFSET * radius) < reach and inwards < 0:
                start = root - max(0, outside) * np.exp(1j * np.angle(root - disc))
                cost = doubt + 0.02 + 2 * outside
                links[_DISC].append(Link(cost, number, reverse, _DISC, start))
            near = np.array(search.query_ball_point([root.real, root.imag], reach), int)
            near = near[owners[near] != number]
            gaps = places[near] - root
            costs = doubt + np.abs(gaps) * (2.5 - 1.5 * np.cos(np.angle(gaps * np.conj(backwards))))
            costs += 0.05 * (stroke.log_widths[:20].mean() - log_widths[near]).clip(0)
            best_first = np.argsort(costs, kind="stable")
            parents, firsts = np.unique(owners[near[best_first]], return_index=True)
            for parent, best in zip(parents.tolist(), best_first[firsts], strict=True):
                links[parent].append(Link(costs[best], number, reverse, parent, places[near[best]]))
    return links


def _join(parent: Vessel, stroke: Stroke, place: complex, darkness: np.ndarray) -> Vessel | None:
    """Join `stroke` to the nearest free piece of `parent`, and give the vessel that it is then in.

    A stroke that goes straight on from its parent's end is the same vessel, and else a branch.
    """
    distances = np.abs(parent.places - place)
    distances[list(parent.branches)] = np.inf
    piece = int(distances.argmin())
    vessel = _in_pieces(stroke, parent.places[piece], darkness)
    if not vessel or distances[piece] > 2 * STEP:
        return None
    at_end = piece >= len(parent.places) - 2 and piece > max(parent.branches, default=-1)
    if at_end and abs(wrapped(vessel.headings[0] - parent.headings[piece])) < _MAX_KINK:
        parent.places = np.concatenate([parent.places[: piece + 1], vessel.places])
        parent.profile = np.concatenate([parent.profile[: piece + 1], vessel.profile])
        return parent
    parent.branches[piece] = vessel
    return vessel


def _in_pieces(stroke: Stroke, start: complex, darkness: np.ndarray) -> Vessel | None:
    """The vessel that runs from `start` into `stroke`. None if it is shorter than one piece."""
    stroke = stroke[int(np.argmax(np.abs(stroke.places - start) > STEP / 2)) :]
    path = np.concatenate([[start], stroke.places])
    along = arc_lengths(path)
    ends = STEP * np.arange(1, int(along[-1] / STEP + 0.5) + 1)
    if not len(ends):
        return None
    pixels = (np.stack([stroke.places.imag, stroke.places.real]) + 0.5) * len(darkness) - 0.5
    contrasts = smooth_profile(ndimage.map_coordinates(darkness, pixels, order=1, mode="nearest"))
    profiles = stroke.log_widths, np.log(contrasts.clip(*CONTRASTS))
    middles = [np.interp(ends - STEP / 2, along[1:], profile) for profile in profiles]
    return Vessel(start, np.interp(ends, along, path), np.column_stack(middles))
