"""The cells of a table: each row's figures, their spread, and their differences from a baseline."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.metrics.bootstrap import Estimate, by_patient
from hpc_retina.tasks.comparison.results import Scores
from hpc_retina.tasks.comparison.rows import Row


@dataclass(frozen=True)
class Cell:
    """One measure of one row."""

    row: str
    measure: str
    estimate: Estimate
    """The mean over the row's repeats."""
    spread: Sequence[float]
    """The figure of each repeat or, if there is one repeat, of each of its folds."""
    difference: Estimate | None
    """From the baseline."""
    images: int | None = None
    patients: int | None = None

    @property
    def sd(self) -> float | None:
        """The sample standard deviation of `spread`."""
        values = [value for value in self.spread if math.isfinite(value)]
        return float(np.std(values, ddof=1)) if len(values) > 1 else None


class PairedScores:
    """One group of scores, on the images that every row was scored on."""

    def __init__(self, group: str, rows: Sequence[Row]) -> None:
        self.group = group
        tables = {row.name: row.scored_rows(group) for row in rows}
        self.rows = [row for row in rows if tables[row.name]]
        indexes = [table.index for repeats in tables.values() for table in repeats]
        self.ids = reduce(pd.Index.intersection, indexes).sort_values()
        self.left_out = len(reduce(pd.Index.union, indexes)) - len(self.ids)
        """How many images only some rows were scored on."""
        self._tables = {
            row.name: [table.loc[self.ids] for table in tables[row.name]] for row in self.rows
        }
        self._first = self._tables[self.rows[0].name][0]
        self._check_same_truth()

    def _scores(self, row: Row) -> Scores:
        return next(r.scores[self.group] for r in row.results if self.group in r.scores)

    def _check_same_truth(self) -> None:
        for row in self.rows:
            for table in self._tables[row.name]:
                for column in ("patient", *self._scores(row).truth):
                    if len(differing := self.ids[table[column] != self._first[column]]):
                        raise UserError(
                            f"{self.rows[0].name} and {row.name} differ in the {column} of "
                            f"{len(differing):,} ids (first: {differing[0]}), so they were not "
                            "scored on the same data.\nScore them all on one set."
                        )

    def cells(self, baseline: Row) -> Iterator[Cell]:
        """Every row is scored on the same resamples of patients, which pairs the differences."""
        functions = {
            row.name: list(map(self._scores(row).statistics, self._tables[row.name]))
            for row in self.rows
        }
        ones = np.ones(len(self.ids), int)
        observed = {name: [f(ones) for f in repeats] for name, repeats in functions.items()}
        every = [figures for repeats in observed.values() for figures in repeats]
        measures = [name for name in every[0] if all(name in figures for figures in every)]

        def statistics(weights: np.ndarray) -> dict[str, float]:
            values = {}
            for name, repeats in functions.items():
                figures = [function(weights) for function in repeats]
                for measure in measures:
                    values[measure, name] = sum(one[measure] for one in figures) / len(figures)
            keyed = {_key("value", *key): value for key, value in values.items()}
            for (measure, name), value in values.items():
                if name != baseline.name and baseline.name in functions:
                    keyed[_key("difference", measure, name)] = (
                        value - values[measure, baseline.name]
                    )
            return keyed

        estimates = by_patient(self._first["patient"], statistics)
        counts = len(self.ids), self._first["patient"].nunique()
        for row in self.rows:
            parts = observed[row.name]
            if len(parts) == 1 and row.pools_folds:
                parts = self._by_fold(row)
            for measure in measures:
                spread = [part.get(measure, math.nan) for part in parts]
                value = estimates[_key("value", measure, row.name)]
                difference = estimates.get(_key("difference", measure, row.name))
                yield Cell(row.name, measure, value, spread, difference, *counts)

    def _by_fold(self, row: Row) -> list[Mapping[str, float]]:
        scores = [
            result.scores[self.group] for result in row.results if self.group in result.scores
        ]
        shared = [one.rows[one.rows["id"].isin(self.ids)] for one in scores]
        return [scores[0].statistics(rows)(np.ones(len(rows), int)) for rows in shared if len(rows)]


def _key(*parts: str) -> str:
    return "\n".join(parts)


def unpaired_cells(measure: str, rows: Sequence[Row], baseline: Row) -> Iterator[Cell]:
    """For a figure of a whole set, which has no interval by patient."""
    figures = {
        row.name: [result.figures[measure] for result in row.results]
        for row in rows
        if all(measure in result.figures for result in row.results)
    }
    for row in rows:
        if values := figures.get(row.name):
            mean, difference = float(np.mean(values)), None
            if row is not baseline and baseline.name in figures and validated_alike(row, baseline):
                change = mean - float(np.mean(figures[baseline.name]))
                difference = Estimate(value=change, low=None, high=None)
            yield Cell(
                row.name, measure, Estimate(value=mean, low=None, high=None), values, difference
            )


def validated_alike(row: Row, other: Row) -> bool:
    """Whether the runs of two rows were validated on the same images. True for other results."""
    ours, theirs = ({repr(result.validated_on) for result in one.results} for one in (row, other))
    return ours == theirs
