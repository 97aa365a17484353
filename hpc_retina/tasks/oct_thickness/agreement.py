"""How far boundaries lie from a grader's. Only what the grader drew is scored."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness.measurement import Row
from hpc_retina.tasks.oct_thickness.thickness import Layer

ALL = "all"
ERRORS = ("unsigned_px", "signed_px", "unsigned_um", "signed_um", "missed", "within_95", "dice")
_Z_95 = 1.96


def shared_boundaries(volume: Volume, labels: Volume) -> list[str]:
    """The names of the boundaries that both have."""
    return [name for name in volume.boundary_names if name in labels.boundary_names]


def measure_errors(volume: Volume, labels: Volume) -> tuple[list[Row], list[float]]:
    """Rows of `errors.csv` for each shared boundary and layer, and each B-scan's unsigned error.

    The lines of `volume` are compared with the first grader's in `labels`, unless the two are one
    volume. So are the lines of a second grader.
    """
    names = shared_boundaries(volume, labels)
    rows: list[Row] = []
    per_scan = [math.nan] * volume.shape[0]
    if not names or volume.boundaries is None or labels.boundaries is None:
        return rows, per_scan
    ours = [volume.boundary_names.index(name) for name in names]
    theirs = [labels.boundary_names.index(name) for name in names]
    drawn = labels.boundaries[:, theirs]
    axial_um = volume.spacing.axial_um or math.nan
    if volume is not labels:
        predicted = volume.boundaries[:, ours]
        spread = None if volume.uncertainty is None else volume.uncertainty[:, ours]
        comparison = {"comparison": f"model against {labels.drawn_by}"}
        rows += [comparison | row for row in _compare(predicted, drawn, names, axial_um, spread)]
        per_scan = scan_errors(predicted, drawn)
    if labels.second_boundaries is not None:
        second = labels.second_boundaries[:, theirs]
        # What only the first grader drew is no mistake of the second's.
        by_both = np.where(np.isnan(second), np.nan, drawn)
        comparison = {"comparison": "second grader against grader"}
        rows += [comparison | row for row in _compare(second, by_both, names, axial_um)]
    return rows, per_scan


def _compare(
    lines: np.ndarray,
    drawn: np.ndarray,
    names: Sequence[str],
    axial_um: float,
    uncertainty: np.ndarray | None = None,
) -> list[Row]:
    rows = boundary_errors(lines, drawn, names, uncertainty)
    for row in rows:
        row |= {f"{kind}_um": row[f"{kind}_px"] * axial_um for kind in ("signed", "unsigned")}
    return rows + [
        {"layer": n, "dice": dice} for n, dice in layer_dice(lines, drawn, names).items()
    ]


def _mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if values.size else math.nan


def boundary_errors(
    lines: np.ndarray,
    drawn: np.ndarray,
    names: Sequence[str],
    uncertainty: np.ndarray | None = None,
) -> list[Row]:
    """From (scans, K, columns) rows: a record for each boundary that is drawn, then one for all.

    A positive error lies deeper. `missed` is the share of drawn points where `lines` has none, and
    `within_95` the share of the others that lie within the 95% interval.
    """
    selections = {name: [k] for k, name in enumerate(names)} | {ALL: list(range(len(names)))}
    records = []
    for name, selected in selections.items():
        errors = lines[:, selected] - drawn[:, selected]
        scored = np.isfinite(errors)
        if not (points := int(np.isfinite(drawn[:, selected]).sum())):
            continue
        record = {
            "boundary": name,
            "points": points,
            "missed": 1 - int(scored.sum()) / points,
            "signed_px": _mean(errors[scored]),
            "unsigned_px": _mean(np.abs(errors[scored])),
        }
        if uncertainty is not None:
            record["within_95"] = _mean(
                (np.abs(errors) <= _Z_95 * uncertainty[:, selected])[scored]
            )
        records.append(record)
    return records


def scan_errors(lines: np.ndarray, drawn: np.ndarray) -> list[float]:
    """Each B-scan's mean unsigned error in rows; NaN where nothing is drawn."""
    return [_mean(errors[np.isfinite(errors)]) for errors in np.abs(lines - drawn)]


def layer_dice(lines: np.ndarray, drawn: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Each layer's Dice overlap, in the columns where both of its boundaries are drawn."""
    scores = {}
    for upper, lower in pairwise(range(len(names))):
        scored = np.isfinite(drawn[:, upper] + drawn[:, lower])
        ours, theirs = (
            stack[:, [upper, lower]].transpose(1, 0, 2)[:, scored] for stack in (lines, drawn)
        )
        shared = np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])
        overlap, *areas = (
            np.nansum(heights.clip(0), dtype=np.float64)
            for heights in (shared, ours[1] - ours[0], theirs[1] - theirs[0])
        )
        if sum(areas):
            scores[str(Layer(names[upper], names[lower]))] = float(2 * overlap / sum(areas))
    return scores
