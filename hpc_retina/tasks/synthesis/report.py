"""A synthesis report, which holds no real image or id, and the closest pairs, which do."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpc_retina.report.page import figure_uri, picture_uri, write_page
from hpc_retina.report.wording import title
from hpc_retina.store.pictures import grid_of, thumbnail
from hpc_retina.tasks.synthesis.comparison import (
    CHANNELS,
    FLOOR,
    STATISTICS,
    Sample,
    cosine_similarities,
    halves,
)
from hpc_retina.tasks.synthesis.meanings import ASSESSMENT
from hpc_retina.tasks.synthesis.verdicts import screened_against, synthesis_verdicts

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#b8a900", "#000000")
_REAL_COLOUR = "#888888"
_BINS = 32
_MATRIX_SIDE = 64
_PICTURE_PX = 256
_GRID_COLUMNS = 8
_DISTANCES = ("kid", "frechet_distance", "precision", "recall", "coverage")
_CLASS_MEASURES = ("kid", "precision", "recall", "coverage", "vessel_density", "branch_length")


def write_synthesis_report(
    path: Path,
    facts: Mapping[str, Any],
    samples: Mapping[str, Sample],
    grids: Mapping[str, Sequence[np.ndarray]],
) -> None:
    colours = {**dict(zip(samples, _COLOURS, strict=False)), FLOOR: _REAL_COLOUR}
    drawn = {
        "vessels": _histograms(
            samples, np.reshape(facts["vessels"]["measures"], (-1, 3)).tolist(), colours
        ),
        "histograms": _histograms(
            samples, [[f"{s}_{c}" for s in STATISTICS] for c in CHANNELS], colours
        ),
        "similarity": _matrices(samples),
    }
    if facts["backbone"]:
        drawn["distances"] = _distances(facts["figures"], colours)
    write_page(
        path,
        "tasks/synthesis/report.html",
        title=f"Synthetic against real: {path.parent.name}",
        facts=facts,
        floor=FLOOR,
        meanings=ASSESSMENT,
        colour_measures=[f"{s}_{kind}" for kind in ("similarity", "distance") for s in STATISTICS],
        class_measures=[name for name in _CLASS_MEASURES if name in facts["figures"][FLOOR]],
        verdicts=synthesis_verdicts(facts),
        grids={
            name: picture_uri(grid_of([thumbnail(p, _PICTURE_PX) for p in ps], _GRID_COLUMNS))
            for name, ps in grids.items()
            if ps
        },
        figures={name: figure_uri(f, path.with_name(f"{name}.pdf")) for name, f in drawn.items()},
    )


def write_closest_pairs(
    path: Path, pairs: Mapping[str, Sequence[Mapping[str, Any]]], copies: Mapping[str, Any]
) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_page(
        path,
        "tasks/synthesis/closest_pairs.html",
        title="Patient data: the closest pairs",
        pairs=pairs,
        copies=copies,
        against=screened_against,
        uri=lambda picture: picture_uri(thumbnail(picture, _PICTURE_PX)),
    )


def _plain(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize="small")


def _distances(figures: Mapping[str, Any], colours: Mapping[str, str]) -> Figure:
    figure = Figure(figsize=(10, 0.9 + 0.3 * len(figures)), layout="constrained")
    for axes, name in zip(
        figure.subplots(1, len(_DISTANCES), sharey=True), _DISTANCES, strict=True
    ):
        for place, (owner, values) in enumerate(figures.items()):
            axes.hlines(-place, values[name]["low"], values[name]["high"], color=colours[owner])
            axes.plot(values[name]["value"], -place, "o", color=colours[owner])
        axes.set_yticks(-np.arange(len(figures)), figures, parse_math=False)
        axes.set(xlabel=title(name), ylim=(0.5 - len(figures), 0.5))
        if name in _DISTANCES[2:]:
            axes.set_xlim(-0.05, 1.05)
        _plain(axes)
    return figure


def _histograms(
    samples: Mapping[str, Sample], layout: Sequence[Sequence[str]], colours: Mapping[str, str]
) -> Figure:
    figure = Figure(figsize=(10, 0.6 + 1.6 * len(layout)), layout="constrained")
    panels = figure.subplots(len(layout), len(layout[0]), squeeze=False)
    for axes, column in zip(panels.ravel(), np.ravel(layout), strict=True):
        columns = {name: s.rows[column].astype(float).dropna() for name, s in samples.items()}
        spans = [values.quantile([0.005, 0.995]) for values in columns.values() if len(values)]
        low, high = (np.min(spans), np.max(spans)) if spans else (0, 1)
        edges = np.histogram_bin_edges([], _BINS, (low, high))
        steps = []
        for name, sample in samples.items():
            shares = np.histogram(columns[name].clip(low, high), edges)[0] / len(sample.rows)
            real = name == FLOOR
            style = {"fill": True, "alpha": 0.4, "zorder": 0} if real else {"linewidth": 1.2}
            steps.append(axes.stairs(shares, edges, color=colours[name], **style))
        axes.set_xlabel(title(column))
        axes.locator_params(nbins=4)
        _plain(axes)
    for axes in panels[:, 0]:
        axes.set_ylabel("Share of images")
    legend = figure.legend(steps, samples, loc="outside upper center", ncols=5, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _matrices(samples: Mapping[str, Sample]) -> Figure:
    """Rows of each are images of a set, and columns are real images of other patients."""
    real = samples[FLOOR]
    yardstick, floor = map(real.take, halves(real.rows["patient"], np.random.default_rng(0)))
    rows = {FLOOR: floor, **{name: sample for name, sample in samples.items() if name != FLOOR}}
    count = min(_MATRIX_SIDE, *(len(sample.rows) for sample in (yardstick, *rows.values())))
    figure = Figure(figsize=(10, 0.8 + 1.9 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), len(STATISTICS), squeeze=False)
    for column, statistic in zip(panels.T, STATISTICS, strict=True):
        theirs = yardstick.colours(statistic)[:count]
        matrices = [
            cosine_similarities(s.colours(statistic)[:count], theirs) for s in rows.values()
        ]
        lowest = min(float(np.percentile(matrices, 1)), 0.999)
        for axes, matrix in zip(column, matrices, strict=True):
            image = axes.imshow(matrix, vmin=lowest, vmax=1, interpolation="none")
            axes.set(xticks=[], yticks=[])
        column[0].set_title(title(statistic), fontsize="medium")
        bar = figure.colorbar(image, ax=column, location="bottom", aspect=15, pad=0.02)
        bar.ax.locator_params(nbins=3)
    for axes, name in zip(panels[:, 0], rows, strict=True):
        axes.set_ylabel(name, parse_math=False)
    return figure
