"""An assessment of OCT layers, as `compare` reads it: the model's errors against the labels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from hpc_retina.config.meanings import meaning_of
from hpc_retina.errors import UserError
from hpc_retina.store.origins import origin_of
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.tasks.comparison.results import (
    SHARED_MODEL_HINT,
    Manifest,
    Measure,
    Result,
    Scores,
    means,
    read_table,
)
from hpc_retina.tasks.oct_thickness.agreement import ALL
from hpc_retina.tasks.oct_thickness.meanings import ERRORS

_MODEL = "model against"
_POINTS = "number of labelled points"
_OVERALL = {
    "unsigned_um": Measure("Unsigned error (µm)", -1, 2, is_main=True),
    "unsigned_px": Measure("Unsigned error (px)", -1, 2, is_main=True),
    "signed_px": Measure("Signed error (px)", 0, 2, is_main=True),
    "missed": Measure("Share of points missed", -1, is_main=True),
}


def read_layers(folder: Path, manifest: Manifest) -> list[Result]:
    if not any(comparison.startswith(_MODEL) for comparison in manifest["errors"]):
        raise UserError(
            f"{folder} holds no errors of a model: it had no labelled scans of patients that the "
            "model has not seen.\nSegment and assess a set that has some. " + SHARED_MODEL_HINT
        )
    table = read_table(folder / "errors.csv")
    table = table[table["comparison"].str.startswith(_MODEL)]
    table = table.assign(patient=table["patient"].map(patient_key))
    measures, scores = {}, {}
    for name, measure, rows, column in _measures(table):
        # Micrometres that some volumes lack would describe another cohort than the pixels do.
        if rows[column].isna().all() or (column == "unsigned_um" and _lacks_spacing(rows)):
            continue
        rows = rows[["id", "patient"]].assign(
            **{name: rows[column], _POINTS: rows["points"].fillna(0)}
        )
        measures[name] = replace(measure, meaning=meaning_of(ERRORS, column))
        scores[name] = Scores(rows.dropna(), partial(means, [name]), truth=[_POINTS])
    origin = origin_of(manifest["recipe"])
    return [Result(folder, "an assessment of OCT layers", origin, measures, scores, noun="volumes")]


def _lacks_spacing(rows: pd.DataFrame) -> bool:
    return bool(rows["unsigned_um"].count() < rows["unsigned_px"].count())


def _measures(table: pd.DataFrame) -> Iterator[tuple[str, Measure, pd.DataFrame, str]]:
    """Each measure's name, how it is shown, its rows and its column."""
    for column, measure in _OVERALL.items():
        yield column, measure, table[table["boundary"] == ALL], column
    for boundary, rows in table[table["boundary"] != ALL].groupby("boundary", sort=False):
        measure = Measure(f"{boundary}: unsigned error (px)", -1, 2)
        yield f"unsigned_px_{boundary}", measure, rows, "unsigned_px"
    for layer, rows in table.groupby("layer", sort=False):
        yield f"dice_{layer}", Measure(f"{layer}: Dice", 1), rows, "dice"
