"""A search's table, summary and report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.registry import method_spec
from hpc_retina.report.page import figure_uri, png_uri, write_page
from hpc_retina.store import runs
from hpc_retina.store.tables import write_csv
from hpc_retina.store.trials import TABLE, Trial, ranked
from hpc_retina.tune import figures as search_figures
from hpc_retina.tune.dimensions import format_value
from hpc_retina.tune.space import Space

_SHOWN_TRIALS = 3


def _row(space: Space, trial: Trial) -> dict[str, Any]:
    result = trial.result
    settings = search_figures.searched(space, trial)
    return {
        "trial": trial.number,
        "name": trial.name,
        "state": trial.state,
        "objective": result and result.objective,
        "last_objective": trial.curve[-1][1] if trial.curve else None,
        "images_seen": result.images_seen if result else runs.images_seen(trial.folder),
        **{
            name: v if isinstance(v, int | float) else format_value(v)
            for name, v in settings.items()
        },
        "hosts": " ".join(trial.hosts),
        "cause": result.cause if result else "",
        **{f"val_{name}": value for name, value in (result.measures if result else {}).items()},
    }


def write_trials_table(out: Path, space: Space, trials: Sequence[Trial]) -> None:
    if trials:
        write_csv(out / TABLE, pd.DataFrame([_row(space, trial) for trial in trials]))


def summarise_search(space: Space, trials: Sequence[Trial]) -> list[str]:
    objective, states = space.objective, Counter(trial.state for trial in trials)
    order = ranked(trials, objective.sign)
    winner, best = order[0]
    words = ", ".join(f"{name} {format_value(value)}" for name, value in winner.values.items())
    lines = [
        f"{len(trials)} trials: {states['complete']} complete, {states['stopped']} stopped early, "
        f"{states['failed']} failed."
    ]
    if states["stopped"]:
        stopped = [(t.images, t.result) for t in trials if t.state == "stopped"]
        spared = sum(images - result.images_seen for images, result in stopped if result)
        full = sum(trial.images for trial in trials if trial.state != "failed")
        lines.append(f"Early stopping saved {spared:,} of {full:,} images ({spared / full:.0%}).")
    lines += [
        f"Baseline {trial.name} has {space.measure} {value:.4g}, and the winner "
        f"{abs(best - value):.4g} {'more' if objective.sign > 0 else 'less'}."
        for trial, value in order[1:]
        if trial.name
    ]
    lines += [f"Baseline {t.name} failed." for t in trials if t.name and t.state == "failed"]
    if objective.idle is not None and objective.sign * (best - objective.idle) <= 0:
        lines.append(
            f"No trial beat a model that does nothing, which scores {objective.idle:g}. "
            "Search with longer trials or other ranges before using the winner."
        )
    title = f"Trial {winner.number}{f' ({winner.name})' if winner.name else ''}"
    return [*lines, f"{title} wins, with {space.measure} {best:.4g}: {words or 'no change'}."]


def write_search_report(
    out: Path, space: Space, trials: Sequence[Trial], facts: Mapping[str, Any], caption: str
) -> None:
    order = [trial for trial, _ in ranked(trials, space.objective.sign)]
    figures = {
        "settings": search_figures.against_settings(space, trials, order[0]),
        "curves": search_figures.learning_curves(space, trials, order[0]),
    }
    if facts["importance"]:
        figures["importance"] = search_figures.importance(facts["importance"])
    spec = method_spec(space.method)
    if spec.trade_off:
        figures["pareto"] = search_figures.trade_off(spec.trade_off, trials, order[0])
    shown = [trial for at, trial in enumerate(order) if at < _SHOWN_TRIALS or trial.name]
    write_page(
        out / runs.REPORT,
        "tune/report.html",
        title=f"Search: {out.name}",
        space=space,
        facts=facts,
        caption=caption,
        meanings=spec.measure_meanings(),
        trade_off=spec.trade_off,
        figures={name: figure_uri(one, out / f"{name}.pdf") for name, one in figures.items()},
        grids=[(trial, png_uri(grid.read_bytes())) for trial in shown for grid in _grid(trial)],
        rows=[
            (
                _row(space, trial),
                list(map(format_value, search_figures.searched(space, trial).values())),
            )
            for trial in [*order, *(one for one in trials if one.state != "complete")]
        ],
        columns=list(search_figures.searched(space, order[0])),
    )


def _grid(trial: Trial) -> list[Path]:
    kept = trial.result and trial.result.model_images
    return list((trial.folder / runs.SAMPLES).glob(f"{kept:012}.png"))
