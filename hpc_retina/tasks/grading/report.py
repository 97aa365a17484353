"""A grading's report: scores and the confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpc_retina.report.page import figure_uri, write_page


def write_grading_report(
    path: Path, target: str, counts: Mapping[str, int], metrics: Mapping[str, Any] | None
) -> None:
    matrix = None
    if metrics and metrics["scores"]:
        figure = _confusion(np.array(metrics["confusion"]), metrics["classes"])
        matrix = figure_uri(figure, path.with_name("confusion.pdf"))
    title = f"Grading of {target}: {path.parent.name}"
    write_page(
        path,
        "tasks/grading/report.html",
        title=title,
        counts=counts,
        metrics=metrics,
        matrix=matrix,
    )


def _confusion(counts: np.ndarray, classes: Sequence[str]) -> Figure:
    side = 2.5 + 0.4 * len(classes)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(len(classes)), classes, parse_math=False)
    axes.set_yticks(range(len(classes)), classes, parse_math=False)
    axes.set(xlabel="predicted", ylabel="label")
    return figure
