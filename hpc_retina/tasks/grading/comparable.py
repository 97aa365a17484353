"""A grading, as `compare` reads it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import METRICS
from hpc_retina.errors import UserError
from hpc_retina.metrics.bootstrap import Statistics
from hpc_retina.metrics.classification import REFERABLE_GRADES, Agreement
from hpc_retina.report.wording import title
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.origins import origin_of
from hpc_retina.store.tables import class_name
from hpc_retina.tasks.comparison.results import (
    SHARED_MODEL_HINT,
    Manifest,
    Measure,
    Result,
    Scores,
    read_scored,
)
from hpc_retina.tasks.grading.meanings import SCORES

PROBABILITY = "p:"
"""In the scored rows, this and a label as JSON name the column of that label's probability."""
_BY_CLASS = ("sensitivity", "specificity", "auroc")
_MAX_CLASSES_LISTED = 10


def read_grading(folder: Path, manifest: Manifest) -> list[Result]:
    metrics = read_versioned(folder / METRICS, "result") if (folder / METRICS).exists() else {}
    if not metrics.get("images"):
        raise UserError(
            f"{folder} holds no scores: it had no labelled images of patients that the model has "
            "not seen.\nRun `grade` with --data and a labelled set. " + SHARED_MODEL_HINT
        )
    rows, target = read_scored(folder, manifest), metrics["target"]
    overall = ["accuracy", "kappa", "quadratic_kappa", "auroc"]
    measures = {
        name: Measure(title(name), 1, is_main=True, meaning=SCORES[name]) for name in overall
    }
    if not pd.api.types.is_numeric_dtype(rows["label"]):
        del measures["quadratic_kappa"]
    for name in _questions(rows, target):
        for score in _BY_CLASS:
            is_main = name == "referable"
            heading = title(f"referable_dr_{score}") if is_main else f"{title(score)} for {name}"
            measures[f"{score}_{name}"] = Measure(
                heading, 1, is_main=is_main, meaning=SCORES[score]
            )
    scores = Scores(rows, lambda chosen: _statistics(chosen, target), truth=["label"])
    origin, conditions = origin_of(manifest["recipe"]), {"the label that they grade": target}
    confusion = np.array(metrics["confusion"])
    is_constant = confusion.any(axis=0).sum() == 1 < confusion.any(axis=1).sum()
    caveats = ["predicts a single class"] if is_constant else []
    facts: dict[str, Any] = {"conditions": conditions, "caveats": caveats}
    return [Result(folder, "a grading", origin, measures, {"": scores}, **facts)]


def _questions(rows: pd.DataFrame, target: str) -> dict[str, list[int | str]]:
    """The classes that are each scored against the rest, by name."""
    labels = sorted(set(rows["label"].tolist()))
    listed = labels if len(labels) <= _MAX_CLASSES_LISTED else []
    referable = {"referable": [*REFERABLE_GRADES]} if target == "dr_grade" else {}
    return {**referable, **{class_name(target, label): [label] for label in listed}}


def _statistics(rows: pd.DataFrame, target: str) -> Statistics:
    columns = [name for name in rows.columns if name.startswith(PROBABILITY)]
    learnt = [json.loads(name.removeprefix(PROBABILITY)) for name in columns]
    probabilities = rows[columns].fillna(0).to_numpy()  # a fold may never have learnt a class
    agreement = Agreement(rows["label"].tolist(), probabilities, learnt)
    detections = {name: agreement.detection(c) for name, c in _questions(rows, target).items()}

    def statistics(weights: np.ndarray) -> dict[str, float]:
        figures = agreement.scores(weights)
        for name, detection in detections.items():
            scores = detection.scores(weights)
            figures |= {f"{score}_{name}": scores[score] for score in _BY_CLASS}
        return figures

    return statistics
