"""An assessment of an enhanced set, as `compare` reads it."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from hpc_retina.cluster.outputs import TABLE
from hpc_retina.config.meanings import meaning_of
from hpc_retina.metrics.bootstrap import Statistics
from hpc_retina.report.wording import title
from hpc_retina.store.origins import input_origin, origin_of
from hpc_retina.tasks.comparison.results import Manifest, Measure, Result, Scores, read_table
from hpc_retina.tasks.enhancement.meanings import ASSESSMENT
from hpc_retina.tasks.enhancement.summary import Builder, measures_of, names_between
from hpc_retina.tasks.enhancement.verdicts import MIN_EFFECTS, digits

_MAIN = (
    *("psnr", "ssim", "converted_ratio", "vessel_dice"),
    *("dr_accuracy", "dr_kappa", "dr_auroc", "new_red_spots"),
)
_HIGHER_IS_BETTER = ("dr_", "good_", "ms_ssim", "passthrough", "whole_frame")
_LOWER_IS_BETTER = ("new_", "graded_reject")


def read_enhancement(folder: Path, manifest: Manifest) -> list[Result]:
    """The enhanced version is the result. The input and the classical enhancers are controls."""
    rows = read_table(folder / TABLE)
    dr_classes = list(map(int, names_between(rows, "p_dr", "_enhanced")))
    measures: dict[str, Measure] = {}
    scores: dict[str, dict[str, Scores]] = defaultdict(dict)
    for name, used, versions, builder in measures_of(rows, dr_classes):
        meaning = meaning_of(ASSESSMENT, name)
        measures[name] = Measure(title(name), _sign(name), digits(name), name in _MAIN, meaning)
        for version in versions:
            scores[version][name] = Scores(used, partial(_statistics, name, builder, version))
    order = [*(name for name in _MAIN if name in measures), *measures]
    result = Result(
        folder,
        "an assessment of an enhanced set",
        origin_of(manifest["recipe"]),
        {name: measures[name] for name in order},
        scores.pop("enhanced"),
        conditions=_conditions(manifest["recipe"]),
    )
    controls = [
        replace(result, name=title(version), scores=scores[version])
        for version in sorted(scores, key=lambda version: version != "input")
    ]
    return [replace(result, controls=controls)]


def _statistics(name: str, builder: Builder, version: str, rows: pd.DataFrame) -> Statistics:
    statistic = builder(rows, version)
    return lambda weights: {name: statistic(weights)}


def _sign(name: str) -> int:
    if name in MIN_EFFECTS:
        return 1 if MIN_EFFECTS[name] > 0 else -1
    if name.startswith(_LOWER_IS_BETTER):
        return -1
    return 1 if name.startswith(_HIGHER_IS_BETTER) else 0


def _conditions(recipe: Manifest) -> dict[str, Any]:
    """The models that measure may differ by fold, so that each fold has graders of its own."""

    def model(identity: str) -> tuple[str, list[int]]:
        origin = input_origin(recipe, identity)
        return origin.family, origin.seeds

    inputs = recipe["inputs"]
    conditions = {"their --input": inputs["input"], "their --reference": inputs.get("reference")}
    for name in ("quality_grader", "dr_grader"):
        if name in inputs:
            conditions[f"their --{name.replace('_', '-')}"] = model(inputs[name])
    if recipe["settings"].get("segment", True):
        conditions["their --segmenters"] = list(map(model, inputs.get("segmenters", ())))
    return conditions
