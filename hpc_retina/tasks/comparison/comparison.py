"""A whole comparison: its rows, columns, cells and notes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from hpc_retina.errors import UserError, suggest
from hpc_retina.metrics.bootstrap import MIN_PATIENTS, RESAMPLES
from hpc_retina.tasks.comparison.estimates import (
    Cell,
    PairedScores,
    unpaired_cells,
    validated_alike,
)
from hpc_retina.tasks.comparison.results import Measure, read_results
from hpc_retina.tasks.comparison.rows import choose_baseline, make_rows

_COLUMNS_WITHOUT_MAIN = 8


class Comparison:
    """Reads folders, and refuses those that cannot be compared. `cells` does the slow work."""

    def __init__(
        self,
        labels: Mapping[Path, str],
        names: Sequence[str] = (),
        baseline: str | Path | None = None,
        columns: Sequence[str] = (),
    ) -> None:
        """`labels` are the folders, each with a short name."""
        self.results = [result for folder in labels for result in read_results(folder)]
        controls, self.given = make_rows(self.results, labels, names)
        self.members = {
            row.name: [result.name or labels[result.folder] for result in row.results]
            for row in self.given
        }
        self.rows = [*controls, *self.given]
        self.baseline = choose_baseline(self.rows, self.given, baseline)
        self.noun = self.results[0].noun
        self._described = {n: m for result in self.results for n, m in result.measures.items()}
        self._chosen = [name.lower().replace("-", "_") for name in columns]
        known = {name.lower().replace("-", "_"): name for name in self._described}
        if unknown := [name for name in self._chosen if name not in known]:
            raise UserError(f"There is no measure {unknown[0]}. {suggest(unknown[0], known)}")
        self._chosen = [known[name] for name in self._chosen]
        self._paired = [
            PairedScores(group, self.rows)
            for group in dict.fromkeys(name for result in self.results for name in result.scores)
            if all(row.scored_rows(group) for row in self.given)
        ]
        self._unpaired = [
            name for name in self.results[0].figures if all(name in r.figures for r in self.results)
        ]
        self._check_something_is_shared()

    def _check_something_is_shared(self) -> None:
        if self._unpaired or any(len(scores.ids) for scores in self._paired):
            return
        names = ", ".join(row.name for row in self.given)
        if not self._paired:
            raise UserError(
                f"There is no measure that all of {names} have.\nCompare results of one task, and "
                "runs that had validation images."
            )
        raise UserError(
            f"There are no {self.noun} that all of {names} were scored on.\nScore them all on one "
            "set, with the same --where, and give every fold of a cross-validation."
        )

    @cached_property
    def cells(self) -> dict[tuple[str, str], Cell]:
        """By row and measure."""
        cells: list[Cell] = []
        for scores in self._paired:
            cells += scores.cells(self.baseline) if len(scores.ids) else ()
        for measure in self._unpaired:
            cells += unpaired_cells(measure, self.rows, self.baseline)
        return {(cell.row, cell.measure): cell for cell in cells}

    @cached_property
    def measures(self) -> dict[str, Measure]:
        """Those that have cells."""
        present = {measure for _, measure in self.cells}
        return {name: measure for name, measure in self._described.items() if name in present}

    @cached_property
    def columns(self) -> dict[str, Measure]:
        """The measures of the main table."""
        chosen = [name for name in self._chosen if name in self.measures]
        main = [name for name, measure in self.measures.items() if measure.is_main]
        names = chosen or main or list(self.measures)[:_COLUMNS_WITHOUT_MAIN]
        return {name: self.measures[name] for name in names}

    def cell(self, row: str, measure: str) -> Cell | None:
        return self.cells.get((row, measure))

    @property
    def has_differences(self) -> bool:
        return any(cell.difference for cell in self.cells.values())

    def legend(self) -> list[str]:
        """How to read the table."""
        sentences = []
        cells = [cell for cell in self.cells.values() if cell.measure in self.columns]
        if counts := sorted({(cell.images, cell.patients) for cell in cells if cell.images}):
            (fewest, _), (most, patients) = counts[0], counts[-1]
            amount = f"{most:,} {self.noun} of {patients:,} patients"
            sentences.append(
                f"Each column is scored on the same {self.noun} in every row: "
                + (f"{amount}." if fewest == most else f"from {fewest:,} to {amount}.")
            )
        if any(row.pools_folds for row in self.given):
            sentences.append("The held-out patients of a row's folds are pooled.")
        if any(cell.sd is not None for cell in cells):
            sentences.append(
                "After ± is the standard deviation over a row's seeds or, with one seed, its folds."
                if any(row.pools_folds for row in self.given)
                else "Figures are the mean ± the standard deviation over a row's seeds or folds."
            )
        if any(cell.estimate["low"] is not None for cell in cells):
            sentences.append(
                f"In brackets are 95% intervals from {RESAMPLES:,} resamples of the patients, "
                "which leave out the variation between trainings."
            )
            if self.has_differences:
                sentences.append("Differences are paired, and bold where the interval excludes 0.")
        elif counts:
            sentences.append(f"An interval needs {MIN_PATIENTS} patients.")
        return sentences

    def warnings(self) -> list[str]:
        """What limits the comparison. It goes wherever the table does."""
        warnings = [note for row in self.given for note in row.notes()]
        if others := [row.name for row in self.given if not validated_alike(row, self.baseline)]:
            warnings.append(
                f"Validated on other images than {self.baseline.name}, and so not comparable with "
                f"it: {', '.join(others)}."
            )
        return warnings + list(dict.fromkeys(note for r in self.results for note in r.notes))

    def notes(self) -> list[str]:
        """What was left out."""
        notes = []
        if left_out := max((scores.left_out for scores in self._paired), default=0):
            notes.append(
                f"Left out, since not every row was scored on them: {left_out:,} {self.noun}."
            )
        if missing := [m.title for name, m in self._described.items() if name not in self.measures]:
            notes.append(f"Measures left out, since not every row has them: {', '.join(missing)}.")
        return notes

    @property
    def is_of_runs(self) -> bool:
        return bool(self.results[0].validated_on)
