"""A run's report: samples, curves and settings."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from hpc_retina.config.meanings import Meaning, Meanings, meaning_of
from hpc_retina.registry import method_spec
from hpc_retina.report.page import figure_uri, png_uri, write_page
from hpc_retina.report.wording import title
from hpc_retina.store.runs import REPORT, SAMPLES, read_metrics
from hpc_retina.store.tables import describe_where

_EARLIER_GRIDS = 4
_COLUMNS = 3
_LOOP_MEANINGS: Meanings = {
    "*_grad_norm": Meaning(
        "The length of an optimiser's gradient, before any clipping.",
        "It should stay level. If spikes come with jumps in a loss, set --max-grad-norm.",
    ),
    "images_per_second": Meaning(
        "The speed of training, over all workers.",
        "It dips at each validation. A lasting drop means a busy node or a slow disk.",
    ),
}


def training_meanings(method: str) -> Meanings:
    """What everything in a run's metrics means. Empty for a plug-in that declares nothing."""
    declared = method_spec(method).measure_meanings()
    return {**_LOOP_MEANINGS, **declared} if declared else {}


def write_training_report(run: Path, facts: Mapping[str, Any], caption: str) -> None:
    metrics = pd.DataFrame(read_metrics(run)).set_index("images_seen")
    grids = {int(grid.stem): grid for grid in sorted((run / SAMPLES).glob("[0-9]*.png"))}
    kept = facts["model_images"]
    others = [images for images in grids if images != kept]
    others = others[:: math.ceil(len(others) / _EARLIER_GRIDS) or 1]
    names = list(dict.fromkeys(name.removeprefix("val_") for name in metrics.columns))
    names.sort(key=lambda n: (f"val_{n}" not in metrics, bool(meaning_of(_LOOP_MEANINGS, n))))
    write_page(
        run / REPORT,
        "training/report.html",
        title=f"Training of {facts['method']}: {run.name}",
        facts=facts,
        caption=caption,
        settings=_readable(facts["recipe"]["settings"]),
        kept_grid=png_uri(grids[kept].read_bytes()) if kept in grids else None,
        other_grids={images: png_uri(grids[images].read_bytes()) for images in others},
        curves=figure_uri(_curves(metrics, names, kept)),
        training_curves=[name for name in names if name not in facts["validation"]],
        meanings=training_meanings(facts["method"]),
    )


def _readable(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that have a value, as they are typed after their flags."""
    texts = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            texts[name] = describe_where(value)
        elif isinstance(value, list):
            texts[name] = " ".join(map(str, value))
        elif value is not None:
            texts[name] = str(value)
    return {name: text for name, text in texts.items() if text}


def _curves(metrics: pd.DataFrame, names: Sequence[str], kept: int) -> Figure:
    """A panel for each measure, with its training and validation curves together."""
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(10, 2.1 * rows))
    # Fixed margins, since a layout engine takes longer than the drawing itself.
    figure.subplots_adjust(0.08, 0.24 / rows, 0.98, 1 - 0.15 / rows, wspace=0.33, hspace=0.7)
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, _COLUMNS, index)
        if name in metrics:
            axes.plot(metrics[name].dropna(), color="#0072b2", linewidth=0.8)
        if f"val_{name}" in metrics:
            axes.plot(metrics[f"val_{name}"].dropna(), ".-", color="#d55e00")
        values = metrics.filter(items=[name, f"val_{name}"]).to_numpy().ravel()
        values = values[~pd.isna(values)]
        if values.min() > 0 and values.max() > 50 * pd.Series(values).median():
            axes.set_yscale("log")  # one early spike would flatten the rest
        axes.axvline(kept, color="grey", linestyle=":")
        axes.set_title(title(name), y=1, fontsize="medium")
        axes.set(xlabel="images seen", xlim=(0, 1.03 * metrics.index.max()))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
