"""Comparing runs: their validation figures, their curves and their settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from hpc_retina.config.meanings import meaning_of
from hpc_retina.registry import method_names, method_spec
from hpc_retina.report.wording import title
from hpc_retina.store import runs
from hpc_retina.store.origins import input_origin, origin_of
from hpc_retina.store.trials import read_trials
from hpc_retina.tasks.comparison.results import Manifest, Measure, Result
from hpc_retina.tasks.comparison.rows import Row

_NOTE = (
    "These are the validation figures that each model was selected on, which flatters it. "
    "For a paper, score the runs on held-out patients."
)
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_PANELS_ACROSS = 3
_MAX_PANELS = 24


def read_run(folder: Path, manifest: Manifest) -> list[Result]:
    recipe, figures = manifest["recipe"], manifest["validation"]
    spec = method_spec(manifest["method"]) if manifest["method"] in method_names() else None
    signs = {name: one.sign for name, one in spec.objectives.items()} if spec else {}
    meanings = spec.measure_meanings() if spec else {}
    measures = {
        name: Measure(title(name), signs.get(name, 0), 3, name in signs, meaning_of(meanings, name))
        for name in figures
    }
    fixed = {name: recipe["settings"].get(name) for name in spec.fixed_in_search} if spec else {}
    origin = origin_of(recipe)
    validated_on = {
        "data": [input_origin(recipe, identity).family for identity in recipe["inputs"]["data"]],
        "where": recipe["settings"]["where"],
        "fold": origin.fold,
        **fixed,
        "size": manifest["size"],
    }
    facts: dict[str, Any] = {"figures": figures, "validated_on": validated_on, "notes": [_NOTE]}
    return [Result(folder, "a run", origin, measures, **facts)]


def read_search(folder: Path, manifest: Manifest) -> list[Result]:
    """The runs of a search's complete trials."""
    return [
        replace(result, name=trial.name or f"trial {trial.number}")
        for trial in read_trials(folder)
        if (trial.folder / runs.MANIFEST).exists() and trial.state == "complete"
        for result in read_run(trial.folder, runs.read_manifest(trial.folder))
    ]


def differing_settings(rows: Sequence[Row]) -> dict[str, list[str]]:
    """For each setting or input that is not the same in all runs, its values in each row."""
    recorded = [[_settings(result.folder) for result in row.results] for row in rows]
    names = dict.fromkeys(name for row in recorded for settings in row for name in settings)
    table = {}
    for name in names:
        values = [dict.fromkeys(settings.get(name, "") for settings in row) for row in recorded]
        if len({value for row in values for value in row}) > 1:
            table[name] = ["; ".join(row) for row in values]
    return table


def _settings(run: Path) -> dict[str, str]:
    recipe = runs.read_manifest(run)["recipe"]
    method = recipe["settings"]["method"]
    added = method_spec(method).config.values_before_added() if method in method_names() else {}
    settings = {name: _typed(value) for name, value in (added | recipe["settings"]).items()}
    for name, value in recipe["inputs"].items():
        checksums = value if isinstance(value, list) else [value]
        settings[f"{name} (checksum)"] = " ".join(checksum[:8] for checksum in checksums)
    return settings


def _typed(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_typed(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def overlaid_curves(rows: Sequence[Row], first: Sequence[str]) -> Figure | None:
    """A panel for each logged value, and a line for each run. Validation `first` comes first."""
    logs: dict[Path, pd.DataFrame] = {}
    for row in rows:
        for result in row.results:
            if records := runs.read_metrics(result.folder):
                logs[result.folder] = pd.DataFrame(records).set_index("images_seen")
    logged = dict.fromkeys(name for log in logs.values() for name in log.columns)
    main = [f"val_{name}" for name in first]
    names = sorted(logged, key=lambda name: (name not in main, name.startswith("val_")))
    if not (names := names[:_MAX_PANELS]):
        return None
    height, legend_lines = math.ceil(len(names) / _PANELS_ACROSS), math.ceil(len(rows) / 4)
    figure = Figure(figsize=(10, 2.4 * height + 0.3 * legend_lines), layout="constrained")
    styles: list[Mapping[str, Any]] = [
        {"color": _COLOURS[at % len(_COLOURS)], "ls": _DASHES[at // len(_COLOURS) % len(_DASHES)]}
        for at in range(len(rows))
    ]
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(height, _PANELS_ACROSS, number)
        marker = "." if name.startswith("val_") else ""
        for row, style in zip(rows, styles, strict=True):
            for result in row.results:
                if name in logs.get(result.folder, ()):
                    curve = logs[result.folder][name].dropna()
                    axes.plot(curve, marker=marker, linewidth=0.9, alpha=0.8, **style)
        values = pd.concat(log[name].dropna() for log in logs.values() if name in log)
        if values.min() > 0 and values.max() > 50 * values.median():
            axes.set_yscale("log")  # one early spike would flatten the rest
        axes.set_title(name.replace("_", " "), parse_math=False)
        axes.set_xlabel("images seen")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], **style) for style in styles]
    labels = [row.name.replace("$", r"\$") for row in rows]
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure
