"""An enhancement's report: verdicts, measures, and photographs with the worst cases first."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hpc_retina.report.page import figure_uri, picture_uri, write_page
from hpc_retina.report.wording import title
from hpc_retina.store.pictures import thumbnail
from hpc_retina.tasks.enhancement.measures import GOOD, REJECT, VERSIONS, lesion_kinds
from hpc_retina.tasks.enhancement.verdicts import digits, enhancement_verdicts

_PICTURE_PX, _DIFFERENCE_GAIN = 320, 2
_COLOURS = {"input": "#777777", "clahe": "#e69f00", "enhanced": "#0072b2"}
_COLUMNS = 4
_MISSING = {
    "converted_ratio": "Converted ratio: needs --quality-grader and images labelled reject.",
    "passthrough_db": "Change to good photographs: needs undegraded images labelled good.",
    "psnr": "PSNR, SSIM and MS-SSIM: need a degraded input and its clean set as --reference.",
    "vessel_auroc": "Vessels: need a mask named vessels.",
    "_contrast_of_input": "Lesions: need lesion masks.",
    "dr_accuracy": "DR grading: needs --dr-grader and DR labels.",
}


def write_enhancement_report(
    path: Path,
    rows: pd.DataFrame,
    measures: Mapping[str, Any],
    notes: Sequence[str],
    versions_of: Callable[[str], Mapping[str, np.ndarray]],
) -> None:
    galleries = {
        heading: [
            {
                "id": rows.at[at, "id"],
                "mark": f"{mark}: {values[at]:.2f}",
                "pictures": _pictures(versions_of(str(rows.at[at, "id"]))),
            }
            for at in _worst_and_typical(values)
        ]
        for heading, mark, values in _rankings(rows)
        if values.notna().any()
    }
    write_page(
        path,
        "tasks/enhancement/report.html",
        title=f"Enhancement: {path.parent.name}",
        notes=notes,
        verdicts=enhancement_verdicts(measures),
        measures=measures,
        digits=digits,
        missing=[
            why for end, why in _MISSING.items() if not any(m.endswith(end) for m in measures)
        ],
        figure=figure_uri(_panels(measures), path.with_name("measures.pdf")) if measures else None,
        galleries=galleries,
        difference_gain=_DIFFERENCE_GAIN,
    )


def _rankings(rows: pd.DataFrame) -> Iterator[tuple[str, str, pd.Series]]:
    """Ways in which an image can have fared badly. Lower values are worse."""

    def gain(measure: str) -> pd.Series:
        return rows[f"{measure}_enhanced"] - rows[f"{measure}_input"]

    if kinds := lesion_kinds(rows):
        kept = [rows[f"contrast_{k}_enhanced"] / rows[f"contrast_{k}_input"] for k in kinds]
        yield "Lesions", "least share of contrast kept", pd.concat(kept, axis=1).min(axis=1)
    if "vessel_auroc_input" in rows:
        yield "Vessels", "change in AUROC", gain("vessel_auroc")
    if "psnr_input" in rows:
        yield "Against the clean photograph", "gain in dB", gain("psnr")
    graded = "p_good_input" in rows
    if graded:
        rejects = gain("p_good").where(rows["quality"] == REJECT)
        yield "Rejects", "change in the chance of good", rejects
    good, change = (rows["quality"] == GOOD) & ~rows["degraded"], rows["from_input_db_enhanced"]
    yield "Good photographs", "dB from the input", change.where(good)
    shown = good | (graded & (rows["quality"] == REJECT)) | ("psnr_input" in rows)
    yield "Other photographs, most changed first", "dB from the input", change.where(~shown)


def _worst_and_typical(values: pd.Series) -> list[int]:
    order = values.dropna().sort_values(kind="stable").index
    places = [0, 1, 2, *(int(share * (len(order) - 1)) for share in (0.25, 0.5, 0.75, 1))]
    return [int(order[place]) for place in sorted(set(places)) if place < len(order)]


def _pictures(versions: Mapping[str, np.ndarray]) -> dict[str, str]:
    change = versions["enhanced"].astype(np.int16) - versions["input"]
    pictures = {
        "before": versions["input"],
        "after": versions["enhanced"],
        "difference": (128 + _DIFFERENCE_GAIN * change).clip(0, 255).astype(np.uint8),
        "CLAHE": versions["clahe"],
        **({"clean": versions["reference"]} if "reference" in versions else {}),
    }
    return {n: picture_uri(thumbnail(p, _PICTURE_PX)) for n, p in pictures.items()}


def _panels(measures: Mapping[str, Any]) -> Figure:
    columns = min(_COLUMNS, len(measures))
    rows = math.ceil(len(measures) / columns)
    figure = Figure(figsize=(2.6 * columns, 2.2 * rows), layout="constrained")
    for index, (name, measure) in enumerate(measures.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for place, version in enumerate(VERSIONS):
            estimate = measure.get(version, {})
            if estimate.get("value") is not None:
                axes.plot(place, estimate["value"], "o", color=_COLOURS[version])
            if estimate.get("low") is not None:
                axes.vlines(place, estimate["low"], estimate["high"], color=_COLOURS[version])
        axes.set_xticks(range(len(VERSIONS)), map(title, VERSIONS))
        axes.set_xlim(-0.5, len(VERSIONS) - 0.5)
        axes.set_title(title(name).replace(" contrast", "\ncontrast"), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    return figure
