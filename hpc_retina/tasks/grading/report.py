"""A grading's report: pictures of each class, the rejects and, with labels, scores and curves."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hpc_retina.metrics.classification import Detection
from hpc_retina.report.page import figure_uri, photograph_uri, write_page
from hpc_retina.report.wording import class_counts, counted
from hpc_retina.tasks.grading.meanings import SCORES
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.tasks.grading.scores import Scores

PICTURE_PX = 320
_PICTURES, _MAX_PICTURES_PER_CLASS = 60, 12
_MAX_LISTED = 1000
_MIN_COUNT_TO_WARN = 20
_MAX_CURVES = 10
_CALIBRATION_BINS, _MIN_BIN_COUNT = 10, 5


class Predictions:
    """Collects each image's name, class and confidence, by the number that finds its picture."""

    def __init__(self, model: Grader) -> None:
        self.target = model.target
        self._names = dict(zip(model.classes, model.class_names, strict=True))
        self._pieces: list[pd.DataFrame] = []

    def add(self, grades: pd.DataFrame, names: pd.Series) -> None:
        confidence = grades[[f"p_{name}" for name in self._names.values()]].max(axis=1)
        piece = {"name": names, "predicted": grades["predicted"], "confidence": confidence}
        self._pieces.append(pd.DataFrame(piece))

    @cached_property
    def by_class(self) -> dict[str, pd.DataFrame]:
        """Each class's images, the most confident first."""
        table = pd.concat(self._pieces).sort_values("confidence", ascending=False, kind="stable")
        return {name: table[table["predicted"] == label] for label, name in self._names.items()}

    @property
    def total(self) -> int:
        return sum(map(len, self._pieces))

    def examples(self) -> dict[str, pd.DataFrame]:
        """Some images of each class, evenly spaced from the most confident to the least."""
        count = min(max(_PICTURES // len(self._names), 1), _MAX_PICTURES_PER_CLASS)
        return {
            name: rows.iloc[
                np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)
            ]
            for name, rows in self.by_class.items()
        }

    def shown(self) -> list[int]:
        return sorted(number for rows in self.examples().values() for number in rows.index)

    def describe(self) -> str:
        counts = class_counts({name: len(rows) for name, rows in self.by_class.items()})
        return f"{self.target} of {counted(self.total, 'image')} ({counts})."

    def warnings(self) -> list[str]:
        used = [name for name, rows in self.by_class.items() if len(rows)]
        if len(used) > 1 or self.total < _MIN_COUNT_TO_WARN:
            return []
        return [f"Every image got the same class, {used[0]}. Check that against the pictures."]


def write_grading_report(
    path: Path, predictions: Predictions, pictures: Mapping[int, np.ndarray], scores: Scores | None
) -> None:
    """`pictures` are those of `predictions.shown()`."""
    figures = {}
    if scores and scores.detections:
        matrix = _confusion(np.array(scores.metrics["confusion"]), scores.metrics["classes"])
        figures["confusion"] = figure_uri(matrix, path.with_name("confusion.pdf"))
        figures["curves"] = figure_uri(_curves(scores.detections), path.with_name("curves.pdf"))
    is_quality = predictions.target == "quality"
    rejects = predictions.by_class.get("reject") if is_quality else None
    write_page(
        path,
        "tasks/grading/report.html",
        title=f"Grading of {predictions.target}: {path.parent.name}",
        predictions=predictions,
        pictures={number: photograph_uri(picture) for number, picture in pictures.items()},
        rejects=[] if rejects is None else list(rejects.head(_MAX_LISTED).itertuples()),
        metrics=scores.metrics if scores else None,
        meanings=SCORES,
        figures=figures,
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


def _curves(detections: Mapping[str, Detection]) -> Figure:
    """The ROC and calibration curves of the most frequent classes."""
    figure = Figure(figsize=(8.4, 4), layout="constrained")
    roc, calibration = figure.subplots(1, 2)
    mixed = [name for name, task in detections.items() if 0 < task.positive.mean() < 1]
    frequent = sorted(mixed, key=lambda name: -detections[name].positive.sum())[:_MAX_CURVES]
    names = [name for name in mixed if name in frequent]
    for name in names:
        roc.plot(*detections[name].roc_curve())
        points = detections[name].calibration_curve(_CALIBRATION_BINS, _MIN_BIN_COUNT)
        calibration.plot(*points, marker="o", markersize=4)
    if names:
        for text in roc.legend(roc.lines, names, loc="lower right").get_texts():
            text.set_parse_math(False)
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="sensitivity")
    calibration.set(title="Calibration", xlabel="predicted probability", ylabel="share labelled so")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set_aspect("equal")
    return figure
