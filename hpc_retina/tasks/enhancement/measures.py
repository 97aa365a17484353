"""An enhancement's measures: for one photograph, and over a set with confidence intervals.

A photograph has three versions, and a measure has a column `<measure>_<version>` for each.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Agreement
from hpc_retina.metrics.fidelity import ms_ssim, psnr, ssim
from hpc_retina.store.tables import CODES
from hpc_retina.tasks.enhancement.preservation import Lesions, vessel_auroc

VERSIONS = ("input", "clahe", "enhanced")
GOOD, REJECT = (CODES["quality"].index(name) for name in ("good", "reject"))
_FIDELITY = {"psnr": psnr, "ssim": ssim, "ms_ssim": ms_ssim}
_UNCHANGED_DB = 60.0
"""About what rounding to 8 bits costs. A few exact copies must not lift a mean."""

Figure = Callable[[np.ndarray], float]
"""From the images' weights to a number."""


def is_lesion(annotation: str) -> bool:
    return not any(word in annotation for word in ("vessel", "arter", "vein", "disc", "cup", "fov"))


def measure_photograph(
    versions: Mapping[str, np.ndarray], fov: np.ndarray, annotations: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """`versions` holds uint8 (S, S, 3) images, and the clean `reference` if there is one."""
    inside = torch.from_numpy(fov)[None]

    def tensor(name: str) -> torch.Tensor:
        return torch.from_numpy(versions[name]).permute(2, 0, 1)[None] / 255

    row = {}
    for name in VERSIONS:
        if name != "input":
            change = psnr(tensor(name), tensor("input"), inside).item()
            row[f"from_input_db_{name}"] = min(change, _UNCHANGED_DB)
        if "reference" in versions:
            pair = tensor(name), tensor("reference")
            row |= {f"{key}_{name}": f(*pair, inside).item() for key, f in _FIDELITY.items()}
            row[f"whole_frame_psnr_{name}"] = psnr(*pair).item()
    if "vessels" in annotations:
        areas = vessel_auroc(list(versions.values()), annotations["vessels"], fov)
        row |= {f"vessel_auroc_{name}": a for name, a in zip(versions, areas, strict=True)}
    lesions = {kind: mask for kind, mask in annotations.items() if is_lesion(kind)}
    for kind, mask in lesions.items():
        found = Lesions(mask, fov & ~np.any(list(lesions.values()), axis=0))
        row |= {f"contrast_{kind}_{name}": found.contrast(im) for name, im in versions.items()}
    return row


def lesion_kinds(rows: pd.DataFrame) -> list[str]:
    columns = (c for c in rows.columns if c.startswith("contrast_") and c.endswith("_input"))
    return [column.removeprefix("contrast_").removesuffix("_input") for column in columns]


def summarise(rows: pd.DataFrame, dr_classes: Sequence[int | str] = ()) -> dict[str, Any]:
    """Each measure that `rows` allow: its counts, and an estimate per version and difference."""
    measures: dict[str, Any] = {}

    def add(name: str, used: pd.DataFrame, figure: Callable[[pd.DataFrame, str], Figure]) -> None:
        if len(used):
            versions = VERSIONS[1:] if name.startswith("passthrough") else VERSIONS
            measures[name] = _estimate(used, {v: figure(used, v) for v in versions})

    def add_mean(name: str, used: pd.DataFrame, column: str) -> None:
        if f"{column}_enhanced" in used:
            used = used.dropna(subset=f"{column}_enhanced")
            add(name, used, lambda table, version: _mean(table[f"{column}_{version}"]))

    good = rows[(rows["quality"] == GOOD) & ~rows["degraded"]]
    if "graded_enhanced" in rows:
        rejects = rows[rows["quality"] == REJECT]
        for name, used in (("converted_ratio", rejects), ("good_stays_good", good)):
            add(name, used, lambda table, version: _mean(table[f"graded_{version}"] == GOOD))
    add_mean("passthrough_db", good, "from_input_db")
    for name in (*_FIDELITY, "whole_frame_psnr", "vessel_auroc"):
        add_mean(name, rows, name)
    for kind in lesion_kinds(rows):
        used = rows.dropna(subset=f"contrast_{kind}_input")
        for base in ("input", "reference"):
            if f"contrast_{kind}_{base}" in rows:
                add(f"{kind}_contrast_of_{base}", used, _kept(f"contrast_{kind}", base))
    graded = rows[rows["dr_grade"] >= 0]
    if dr_classes and len(graded):
        for score in ("accuracy", "kappa", "quadratic_kappa", "auroc"):
            add(f"dr_{score}", graded, _dr_score(score, dr_classes))
    return measures


def _estimate(rows: pd.DataFrame, figures: Mapping[str, Figure]) -> dict[str, Any]:
    def statistics(weights: np.ndarray) -> dict[str, float]:
        values = {version: figure(weights) for version, figure in figures.items()}
        others = [version for version in values if version != "enhanced"]
        return values | {f"gain_over_{v}": values["enhanced"] - values[v] for v in others}

    counts = {"images": len(rows), "patients": rows["patient"].nunique()}
    return {**counts, **by_patient(rows["patient"], statistics)}


def _mean(column: pd.Series) -> Figure:
    values = column.to_numpy(float)
    return lambda weights: float(values @ weights / weights.sum())


def _kept(measure: str, base: str) -> Callable[[pd.DataFrame, str], Figure]:
    """A ratio of sums: image by image, a lesion with next to no contrast would swamp the rest."""

    def figure(rows: pd.DataFrame, version: str) -> Figure:
        before = rows[f"{measure}_{base}"].to_numpy(float)
        after = rows[f"{measure}_{version}"].to_numpy(float) * np.sign(before)
        return lambda weights: float(after @ weights / (np.abs(before) @ weights or math.nan))

    return figure


def _dr_score(score: str, classes: Sequence[int | str]) -> Callable[[pd.DataFrame, str], Figure]:
    def figure(rows: pd.DataFrame, version: str) -> Figure:
        odds = rows[[f"p_dr{label}_{version}" for label in classes]].to_numpy(float)
        agreement = Agreement(rows["dr_grade"].tolist(), odds, classes)
        return lambda weights: agreement.scores(weights)[score]

    return figure
