"""How far boundaries lie from a grader's. Only what the grader drew is scored."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hpc_retina.tasks.oct_thickness.thickness import Layer

ALL = "all"


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if values.size else math.nan


def boundary_errors(
    found: np.ndarray, drawn: np.ndarray, names: Sequence[str]
) -> list[dict[str, Any]]:
    """From (scans, K, columns) rows: one record for each boundary that is drawn, then one for all.

    A positive error lies deeper. `missed` is the share of drawn points with no counterpart.
    """
    records = []
    for name, own in [*((name, [k]) for k, name in enumerate(names)), (ALL, [*range(len(names))])]:
        errors = (found[:, own] - drawn[:, own])[np.isfinite(drawn[:, own])]
        if errors.size:
            known = errors[np.isfinite(errors)]
            records.append(
                {
                    "boundary": name,
                    "points": errors.size,
                    "missed": 1 - known.size / errors.size,
                    "signed_px": _mean(known),
                    "unsigned_px": _mean(np.abs(known)),
                }
            )
    return records


def scan_errors(found: np.ndarray, drawn: np.ndarray) -> list[float]:
    """Each scan's mean unsigned error in rows; NaN where nothing is drawn."""
    return [_mean(errors[np.isfinite(errors)]) for errors in np.abs(found - drawn)]


def layer_dice(found: np.ndarray, drawn: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Each layer's overlap of the two areas, in the columns where both its lines are drawn."""
    scores = {}
    for upper, lower in pairwise(range(len(names))):
        scored = np.isfinite(drawn[:, upper] + drawn[:, lower])
        ours, theirs = (
            lines[:, [upper, lower]].transpose(1, 0, 2)[:, scored] for lines in (found, drawn)
        )
        shared = np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])
        overlap, *areas = (
            np.nansum(heights.clip(0), dtype=np.float64)
            for heights in (shared, ours[1] - ours[0], theirs[1] - theirs[0])
        )
        if sum(areas):
            scores[str(Layer(names[upper], names[lower]))] = float(2 * overlap / sum(areas))
    return scores
