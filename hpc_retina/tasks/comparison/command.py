"""`compare`: one table from several assessments, gradings or runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hpc_retina import builtin
from hpc_retina.cluster.jobs import ArrayJob, Recipe
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.outputs import METRICS, REPORT
from hpc_retina.config.base import Input
from hpc_retina.console import quiet, say
from hpc_retina.errors import UserError
from hpc_retina.store import sets
from hpc_retina.store.atomic import checksum, write_text
from hpc_retina.store.formats import write_versioned
from hpc_retina.store.manifests import JOB, RUN, find_manifest
from hpc_retina.store.tables import write_csv
from hpc_retina.tasks.comparison import tables
from hpc_retina.tasks.comparison.comparison import Comparison
from hpc_retina.tasks.comparison.config import CompareSettings
from hpc_retina.tasks.comparison.report import CURVES, write_comparison_report
from hpc_retina.tasks.comparison.results import read_results
from hpc_retina.tasks.comparison.rows import folder_labels
from hpc_retina.tasks.comparison.scoring import applying_command, score

CSV, LATEX = "table.csv", "table.tex"
_REPORT_BYTES = 3 * 10**6
_PRESENTATION = ("baseline", "names", "measures", "labels")
"""The settings that may change when the command is repeated."""


def compare(folders: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Compare results or runs into the folder `out`. Keywords are the command's flags."""
    checked = CompareSettings.check({"folders": folders, **options})
    places = [folder.resolve() for folder in checked.folders]
    if twice := [folder for folder in places if places.count(folder) > 1]:
        raise UserError(f"{twice[0]} is given twice. Give each folder once.")
    baseline: str | Path | None = str(checked.baseline) if checked.baseline else None
    if baseline and str(baseline).lower() in builtin.names():
        baseline = builtin.locate(baseline)
    elif baseline and (place := Path(baseline).resolve()) in places:
        baseline = checked.folders[places.index(place)]
    job_class = ScoringJob if checked.data else CompareJob
    return launch(job_class(checked, baseline))


@dataclass
class CompareJob(ArrayJob):
    """Compares finished results. It has no parts, and writes the table when it finishes."""

    options: CompareSettings
    baseline: str | Path | None
    """A row's name, or one of the folders."""

    command = "compare"
    manifest = METRICS
    unit = "runs"

    @cached_property
    def labels(self) -> dict[Path, str]:
        return folder_labels(self.options.folders)

    def result_of(self, folder: Path) -> Path:
        """Where the figures for one of the given folders are."""
        return folder

    @cached_property
    def comparison(self) -> Comparison:
        labels = {self.result_of(folder): label for folder, label in self.labels.items()}
        baseline = self.baseline
        if isinstance(baseline, Path):
            baseline = self.result_of(baseline)
        return Comparison(labels, self.options.names, baseline, self.options.measures)

    def settings(self) -> dict[str, Any]:
        baseline = self.labels[self.baseline] if isinstance(self.baseline, Path) else self.baseline
        return {**super().settings(), "labels": list(self.labels.values()), "baseline": baseline}

    def check(self) -> None:
        """Refuse what cannot be compared, as far as that is known before any work."""
        assert self.comparison

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        self.check()
        paths = {name: getattr(self.options, name) for name in self.options.marked(Input)}
        inputs: dict[str, Any] = {
            name: _identity(path) for name, path in paths.items() if isinstance(path, Path)
        }
        return inputs | {"folders": list(map(_identity, self.options.folders))}

    def inputs(self) -> dict[str, Any]:
        return self._inputs

    def accepts_change(self, name: str, recorded: Any) -> bool:
        """A table can be laid out anew, and can gain folders."""
        if name == "folders":
            return set(recorded) <= set(self.inputs()["folders"])
        return name in _PRESENTATION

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
        if not (manifest := self.read_manifest()):
            return False
        wanted = json.loads(json.dumps({"settings": self.settings(), "inputs": self.inputs()}))
        is_current = all(manifest["recipe"][key] == value for key, value in wanted.items())
        return is_current and all((self.out / name).exists() for name in manifest["files"])

    def finish(self, recipe: Recipe) -> None:
        comparison = self.comparison
        write_csv(self.out / CSV, tables.csv_table(comparison))
        write_text(self.out / LATEX, tables.latex_table(comparison))
        write_comparison_report(self.out / REPORT, comparison)
        notes = [" ".join(comparison.legend()), *comparison.warnings(), *comparison.notes()]
        facts = {
            "kind": "comparison",
            "baseline": comparison.baseline.name,
            "rows": comparison.members,
            "summary": [*tables.text_table(comparison), *filter(None, notes)],
            "files": [name for name in (CSV, LATEX, REPORT, CURVES) if (self.out / name).exists()],
            "recipe": recipe,
        }
        write_versioned(self.out / METRICS, "result", facts)

    def summary(self) -> list[str]:
        return [
            *self.read_manifest()["summary"],
            f"Table: {self.out / CSV} and {LATEX}",
            f"Report: {self.out / REPORT}",
        ]


@dataclass
class ScoringJob(CompareJob):
    """Scores each run on --data first. A part is an empty file that marks a run as scored."""

    uses_torch = True

    @cached_property
    def _runs(self) -> dict[Path, str]:
        """The folders that are runs, each with the name of its own folders under --out."""
        runs = {}
        for folder in self.options.folders:
            if (folder / RUN).exists():
                name = Path(builtin.display_name(folder).replace(":", "-")).name
                runs[folder] = f"{name}-{_identity(folder)[:6]}"
        return runs

    def result_of(self, folder: Path) -> Path:
        return self.out / "results" / self._runs[folder] if folder in self._runs else folder

    def check(self) -> None:
        assert self.options.data
        sets.read_manifest(self.options.data)
        for folder in self.options.folders:
            if folder not in self._runs and read_results(folder)[0].validated_on:
                raise UserError(f"--data scores runs. Give those in {folder} one by one.")
        if not self._runs:
            raise UserError("--data scores runs, and none of these folders is one. Leave it out.")
        commands = {applying_command(run, self.options): run for run in self._runs}
        if len(commands) > 1:
            kinds = " and ".join(f"{run} is for `{name}`" for name, run in commands.items())
            raise UserError(f"{kinds}.\nCompare one kind at a time.")

    def parts(self) -> Sequence[Path]:
        return [self.out / "parts" / name for name in dict.fromkeys(self._runs.values())]

    def prepare(self) -> None:
        """Each run's commands are repeated, which repairs a result and skips a whole one."""
        for marker in self.out.glob("parts/*"):
            marker.unlink()

    def make(self, index: int, path: Path) -> None:
        run = next(folder for folder, name in self._runs.items() if name == path.name)
        with quiet():
            score(run, self.options, self.out / "sets" / path.name, self.result_of(run))
        say(f"{self.labels[run]}: {self.result_of(run) / REPORT}")
        write_text(path, "")

    def made_nothing(self) -> bool:
        return not any(self.out.glob(f"*/*/{JOB}"))

    def plan(self) -> list[str]:
        return [f"Scoring each run on {self.options.data}. Each gets a report of its own."]

    def estimate(self) -> tuple[int, int]:
        assert self.options.data
        shards = sets.read_manifest(self.options.data)["shards"]
        each = _REPORT_BYTES + sum(shard["bytes"] for shard in shards)  # at most a copy of the set
        return len(self._runs) * each, len(self._runs) * (len(shards) + 20)


def _identity(folder: Path) -> str:
    """A checksum of a folder's manifest, which names all that it holds and how that was made."""
    if not (found := find_manifest(folder)):
        raise UserError(f"{folder} is not a finished set, run or result. Check the path.")
    return checksum(folder / found[0])
