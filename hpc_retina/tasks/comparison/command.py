"""`compare`: one table from several assessments, gradings or runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hpc_retina import builtin
from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.outputs import METRICS, REPORT
from hpc_retina.errors import UserError
from hpc_retina.report.page import figure_uri, write_page
from hpc_retina.store.atomic import digest, write_text
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.manifests import find_manifest
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.comparison import tables
from hpc_retina.tasks.comparison.comparison import Comparison
from hpc_retina.tasks.comparison.config import CompareSettings
from hpc_retina.tasks.comparison.rows import folder_labels
from hpc_retina.tasks.comparison.runs import differing_settings, overlaid_curves

CSV, LATEX, CURVES = "table.csv", "table.tex", "curves.pdf"
_REPORT_BYTES = 10**6


def compare(folders: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Compare results or runs into the folder `out`. Keywords are the command's flags."""
    checked = CompareSettings.check({"folders": folders, **options})
    places = [folder.resolve() for folder in checked.folders]
    if twice := [folder for folder in places if places.count(folder) > 1]:
        raise UserError(f"{twice[0]} is given twice. Give each folder once.")
    baseline = str(checked.baseline) if checked.baseline else None
    if baseline and (path := Path(baseline)).resolve() in places:
        baseline = str(checked.folders[places.index(path.resolve())])
    elif baseline and baseline.lower() in builtin.names():
        baseline = str(builtin.locate(baseline))
    return launch(CompareJob(checked, baseline))


@dataclass
class CompareJob(ArrayJob):
    """Writes the table. It has no parts: all of its work is done when it finishes."""

    options: CompareSettings
    baseline: str | None
    """A row's name, or one of the folders as `options` has it."""

    command = "compare"
    manifest = METRICS

    @cached_property
    def labels(self) -> dict[Path, str]:
        return folder_labels(self.options.folders)

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.labels, self.options.names, self.baseline, self.options.measures)

    def settings(self) -> dict[str, Any]:
        baseline = self.baseline and self.labels.get(Path(self.baseline), self.baseline)
        return {**super().settings(), "folders": list(self.labels.values()), "baseline": baseline}

    def inputs(self) -> dict[str, Any]:
        folders = dict.fromkeys(result.folder for result in self.comparison.results)
        return {"folders": [digest(find_manifest(folder)) for folder in folders]}

    def parts(self) -> Sequence[Path]:
        return []

    def make(self, index: int, path: Path) -> None:
        raise NotImplementedError

    def plan(self) -> list[str]:
        rows = self.comparison.given
        names = [f"{row.name} ({row.made_of})" if row.made_of else row.name for row in rows]
        return [f"Comparing {', '.join(names)}."]

    def estimate(self) -> tuple[int, int]:
        return _REPORT_BYTES, 5

    def finished(self) -> bool:
        manifest = self.read_manifest()
        return bool(manifest) and all((self.out / name).exists() for name in manifest["files"])

    def finish(self, recipe: Recipe) -> None:
        comparison = self.comparison
        write_csv(self.out / CSV, tables.csv_table(comparison))
        write_text(self.out / LATEX, tables.latex_table(comparison))
        self._write_report()
        facts = {
            "kind": "comparison",
            "baseline": comparison.baseline.name,
            "rows": self._members(),
            "summary": [
                *tables.text_table(comparison),
                " ".join(comparison.legend()),
                *comparison.warnings(),
                *comparison.notes(),
            ],
            "files": [name for name in (CSV, LATEX, REPORT, CURVES) if (self.out / name).exists()],
            "recipe": recipe,
        }
        write_versioned(self.out / METRICS, "result", facts)

    def _members(self) -> dict[str, list[str]]:
        return {
            row.name: [result.name or self.labels[result.folder] for result in row.results]
            for row in self.comparison.given
        }

    def _write_report(self) -> None:
        comparison, settings, curves = self.comparison, {}, None
        if comparison.runs:
            settings = differing_settings(comparison.given)
            figure = overlaid_curves(comparison.given, list(comparison.columns))
            curves = figure and figure_uri(figure, self.out / CURVES)
        write_page(
            self.out / REPORT,
            "tasks/comparison/report.html",
            title=f"Comparison: {self.out.name}",
            comparison=comparison,
            lines_of=tables.lines_of,
            arrows=tables.ARROWS,
            members=self._members(),
            settings=settings,
            curves=curves,
        )

    def summary(self) -> list[str]:
        return [
            *self.read_manifest()["summary"],
            f"Table: {self.out / CSV} and {LATEX}",
            f"Report: {self.out / REPORT}",
        ]
