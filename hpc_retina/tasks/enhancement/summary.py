"""An enhancement's measures over a set, each with a 95% interval from resampling the patients."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Agreement, Ranking
from hpc_retina.tasks.enhancement.measures import FIDELITY, GOOD, REJECT, VERSIONS
from hpc_retina.tasks.enhancement.spots import MIN_SPOT_AREA

_REFERABLE_GRADE = 2
_MEANS = (*FIDELITY, "whole_frame_psnr", "vessel_dice", "centreline_dice", "vessel_auroc")

Statistic = Callable[[np.ndarray], float]
"""From how often each image was drawn to a number."""
Builder = Callable[[pd.DataFrame, str], Statistic]
"""From some rows and a version to the statistic of that version."""
Measure = tuple[str, pd.DataFrame, str, Builder]
"""Its name, the rows that it covers, the column that a version must have, and its statistic."""


def summarise(rows: pd.DataFrame, dr_classes: Sequence[int | str] = ()) -> dict[str, Any]:
    """Each measure that `rows` allow: its counts, and an estimate per version and difference."""
    return {
        name: _estimate(used, {version: builder(used, version) for version in versions})
        for name, used, versions, builder in measures_of(rows, dr_classes)
    }


def measures_of(
    rows: pd.DataFrame, dr_classes: Sequence[int | str]
) -> Iterator[tuple[str, pd.DataFrame, list[str], Builder]]:
    """Each measure that `rows` allow: its name, rows, the versions that have it, and statistic."""
    for name, used, column, builder in (*_image_measures(rows), *_dr_measures(rows, dr_classes)):
        if f"{column}_enhanced" not in used:
            continue
        used = used.dropna(subset=f"{column}_enhanced")
        complete = used.dropna(axis="columns")
        versions = [v for v in ("reference", *VERSIONS) if f"{column}_{v}" in complete]
        if len(used):
            yield name, used, versions, builder


def names_between(rows: pd.DataFrame, prefix: str, suffix: str) -> list[str]:
    """What stands between `prefix` and `suffix` in the columns that have both."""
    columns = (c for c in rows.columns if c.startswith(prefix) and c.endswith(suffix))
    return [column.removeprefix(prefix).removesuffix(suffix) for column in columns]


def _image_measures(rows: pd.DataFrame) -> Iterator[Measure]:
    for colour in ("red", "bright"):
        column = f"new_{colour}_area"
        yield f"new_{colour}_spots", rows, column, _mean(column, lambda area: area >= MIN_SPOT_AREA)
    is_redder = _mean("redder_area", lambda area: area >= MIN_SPOT_AREA)
    yield "redder_than_clean", rows, "redder_area", is_redder
    for name in names_between(rows, "new_", "_count_enhanced"):
        yield f"new_{name}_per_image", rows, f"new_{name}_count", _mean(f"new_{name}_count")

    good = rows[(rows["quality"] == GOOD) & ~rows["degraded"]]
    called_good = _mean("graded", lambda verdict: verdict == GOOD)
    yield "converted_ratio", rows[rows["quality"] == REJECT], "graded", called_good
    yield "good_stays_good", good, "graded", called_good
    yield "graded_good", rows, "graded", called_good
    yield "graded_reject", rows, "graded", _mean("graded", lambda verdict: verdict == REJECT)
    yield "passthrough_db", good, "from_input_db", _mean("from_input_db")
    for name in _MEANS:
        yield name, rows, name, _mean(name)
    for kind in names_between(rows, "contrast_", "_input"):
        column = f"contrast_{kind}"
        for base in ("input", "reference"):
            if f"{column}_{base}" in rows:
                yield f"{kind}_contrast_of_{base}", rows, column, _share_kept(column, base)


def _dr_measures(rows: pd.DataFrame, classes: Sequence[int | str]) -> Iterator[Measure]:
    if not classes:
        return
    graded, column = rows[rows["dr_grade"] >= 0], f"p_dr{classes[0]}"
    grades = np.array(classes, int)

    def probabilities(table: pd.DataFrame, version: str) -> np.ndarray:
        return table[[f"p_dr{label}_{version}" for label in classes]].to_numpy(float)

    def agreement(score: str) -> Builder:
        def builder(table: pd.DataFrame, version: str) -> Statistic:
            scored = Agreement(table["dr_grade"].tolist(), probabilities(table, version), classes)
            return lambda weights: scored.scores(weights)[score]

        return builder

    def referable_auroc(table: pd.DataFrame, version: str) -> Statistic:
        chance = probabilities(table, version)[:, grades >= _REFERABLE_GRADE].sum(axis=1)
        return Ranking(table["dr_grade"].to_numpy() >= _REFERABLE_GRADE, chance).auroc

    def called_diseased(table: pd.DataFrame, version: str) -> Statistic:
        return _weighted_mean(grades[probabilities(table, version).argmax(axis=1)] > 0)

    for score in ("accuracy", "kappa", "quadratic_kappa", "auroc"):
        yield f"dr_{score}", graded, column, agreement(score)
    if grades.max() >= _REFERABLE_GRADE:
        yield "referable_dr_auroc", graded, column, referable_auroc
    yield "healthy_called_diseased", rows[rows["dr_grade"] == 0], column, called_diseased


def _estimate(rows: pd.DataFrame, by_version: dict[str, Statistic]) -> dict[str, Any]:
    def statistics(weights: np.ndarray) -> dict[str, float]:
        values = {version: statistic(weights) for version, statistic in by_version.items()}
        others = [version for version in values if version != "enhanced"]
        return values | {f"gain_over_{v}": values["enhanced"] - values[v] for v in others}

    counts = {"images": len(rows), "patients": rows["patient"].nunique()}
    return {**counts, **by_patient(rows["patient"], statistics)}


def _weighted_mean(values: np.ndarray) -> Statistic:
    values = values.astype(float)
    return lambda weights: float(values @ weights / weights.sum())


def _mean(column: str, transform: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Builder:
    return lambda rows, version: _weighted_mean(transform(rows[f"{column}_{version}"].to_numpy()))


def _share_kept(column: str, base: str) -> Builder:
    """A ratio of sums. In a mean of ratios, a lesion with almost no contrast would dominate."""

    def builder(rows: pd.DataFrame, version: str) -> Statistic:
        before = rows[f"{column}_{base}"].to_numpy(float)
        after = rows[f"{column}_{version}"].to_numpy(float) * np.sign(before)
        return lambda weights: float(after @ weights / (np.abs(before) @ weights or math.nan))

    return builder
