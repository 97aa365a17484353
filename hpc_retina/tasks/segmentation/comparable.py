"""An assessment of segmented photographs, as `compare` reads it."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError
from hpc_retina.metrics.bootstrap import Statistics
from hpc_retina.metrics.segmentation import LEVELS
from hpc_retina.report.wording import title
from hpc_retina.store.origins import origin_of
from hpc_retina.tasks.comparison.results import (
    SHARED_MODEL_HINT,
    Manifest,
    Measure,
    Result,
    Scores,
    read_scored,
)
from hpc_retina.tasks.segmentation.assess import COUNTS, pooled_statistics
from hpc_retina.tasks.segmentation.meanings import SCORES

_SIZE, _AREA = "size of the field of view", "area of the drawn mask"


def read_segmentation(folder: Path, manifest: Manifest) -> list[Result]:
    if not (masks := manifest["masks"]):
        raise UserError(
            f"{folder} holds no scores: it had no drawn masks of patients that the model has not "
            "seen.\nSegment and assess a set that has some. " + SHARED_MODEL_HINT
        )
    table, measures, scores = read_scored(folder, manifest), {}, {}
    main = ("dice", "aupr") if len(masks) > 1 else ("dice", "centreline_dice", "auroc", "aupr")
    for mask, facts in masks.items():
        for name in facts["scores"]:
            heading = f"{title(mask)}: {title(name)}" if len(masks) > 1 else title(name)
            measures[f"{mask}_{name}"] = Measure(
                heading, 1, is_main=name in main, meaning=SCORES[name]
            )
        rows = table[["id", "patient", COUNTS + mask]].dropna()
        pixels = np.stack(rows[COUNTS + mask].tolist())[:, :, :LEVELS].sum(axis=2)
        rows = rows.assign(**{_SIZE: pixels.sum(axis=1), _AREA: pixels[:, 1]})
        scores[mask] = Scores(rows, partial(_statistics, mask), truth=[_SIZE, _AREA])
    origin = origin_of(manifest["recipe"])
    return [Result(folder, "an assessment of segmented photographs", origin, measures, scores)]


def _statistics(mask: str, rows: pd.DataFrame) -> Statistics:
    pooled = pooled_statistics(rows[COUNTS + mask], ranking=True)
    return lambda weights: {f"{mask}_{name}": value for name, value in pooled(weights).items()}
