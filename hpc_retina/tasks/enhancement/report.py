"""An enhancement's report: verdicts, measures, and photographs with the worst cases first."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import ndimage

from hpc_retina.report.page import figure_uri, picture_uri, write_page
from hpc_retina.report.wording import title
from hpc_retina.store.pictures import resize, thumbnail
from hpc_retina.tasks.enhancement.meanings import ASSESSMENT
from hpc_retina.tasks.enhancement.measures import GOOD, REJECT, VERSIONS, Photograph
from hpc_retina.tasks.enhancement.spots import MIN_SPOT_AREA
from hpc_retina.tasks.enhancement.summary import names_between
from hpc_retina.tasks.enhancement.verdicts import digits, enhancement_verdicts
from hpc_retina.tasks.segmentation.model import Segmenter

_PICTURE_PX = 320
_DIFFERENCE_GAIN = 2
_CLOSE_UP_SHARE = 0.25
_CLOSE_UPS = 3
_COLOURS = dict(zip(VERSIONS, ("#777777", "#e69f00", "#009e73", "#0072b2"), strict=True))
_COLUMNS = 4
_MISSING = {
    "graded_good": "Quality grades: need --quality-grader.",
    "converted_ratio": "Converted ratio: needs --quality-grader and images labelled reject.",
    "passthrough_db": "Change to good photographs: needs undegraded images labelled good.",
    "psnr": "PSNR, SSIM and MS-SSIM: need a degraded input and its clean set as --reference.",
    "vessel_dice": "Vessel Dice: needs a vessel segmenter, and drawn vessels or --reference.",
    "_per_image": "New lesions by a segmenter: need a set of 256 px or more, or --segmenters.",
    "_contrast_of_input": "Lesion contrast: needs drawn lesions.",
    "dr_accuracy": "DR grading: needs --dr-grader and DR labels.",
}

Case = dict[str, Any]
"""A row of a gallery: the image's `id`, the `mark` that it was chosen by, and its `pictures`."""


def write_enhancement_report(
    path: Path,
    rows: pd.DataFrame,
    measures: Mapping[str, Any],
    notes: Sequence[str],
    photograph_of: Callable[[str], Photograph],
    segmenters: Sequence[Segmenter],
) -> None:
    """Write the page at `path`, and measures.pdf beside it."""
    by_id = rows.set_index("id")
    galleries = {
        heading: [
            {
                "id": name,
                "mark": f"{mark}: {values[name]:.2f}",
                "pictures": _whole_pictures(photograph_of(name).versions),
            }
            for name in _worst_and_typical(values)
        ]
        for heading, mark, values in _rankings(by_id)
        if values.notna().any()
    }
    write_page(
        path,
        "tasks/enhancement/report.html",
        title=f"Enhancement: {path.parent.name}",
        notes=notes,
        verdicts=enhancement_verdicts(measures),
        measures=measures,
        meanings=ASSESSMENT,
        digits=digits,
        missing=[
            why for end, why in _MISSING.items() if not any(m.endswith(end) for m in measures)
        ],
        figure=figure_uri(_panels(measures), path.with_name("measures.pdf")),
        false_lesions=list(_false_lesions(by_id, photograph_of, segmenters)),
        galleries=galleries,
        difference_gain=_DIFFERENCE_GAIN,
    )


def _false_lesions(
    rows: pd.DataFrame, photograph_of: Callable[[str], Photograph], segmenters: Sequence[Segmenter]
) -> Iterator[Case]:
    """Close-ups of the largest new spot or lesion, in the images that gained the most."""

    def worst(column: str, least: int) -> list[tuple[Any, float]]:
        values = rows.get(column, pd.Series(dtype=float))
        return list(values[values >= least].nlargest(_CLOSE_UPS).items())

    for colour in ("red", "bright"):
        for name, area in worst(f"new_{colour}_area_enhanced", MIN_SPOT_AREA):
            photograph = photograph_of(name)
            spots = photograph.new_spots("enhanced")[colour][0, 0].numpy()
            mark = f"new {colour} spots: {area:.0f} px at 256 px"
            yield {"id": name, "mark": mark, "pictures": _close_ups(photograph, spots)}
    for segmenter in segmenters:
        for kind in segmenter.masks:
            for name, count in worst(f"new_{kind}_count_enhanced", 1):
                photograph = photograph_of(name)
                pictures = _close_ups(photograph, photograph.new_lesions(segmenter)[kind])
                mark = f"new {kind.replace('_', ' ')}: {count:.0f}"
                yield {"id": name, "mark": mark, "pictures": pictures}


def _close_ups(photograph: Photograph, spots: np.ndarray) -> dict[str, str]:
    """The versions around the largest region of the bool map `spots`, which may have any size."""
    regions = ndimage.label(spots)[0]
    largest = regions == 1 + np.bincount(regions.ravel(), minlength=2)[1:].argmax()
    side = len(photograph.fov)
    width = max(1, round(_CLOSE_UP_SHARE * side))
    centre = np.nan_to_num(ndimage.center_of_mass(largest)) * side / len(spots)
    top, left = np.clip(centre - width / 2, 0, side - width).astype(int)
    captions = {"input": "before", "enhanced": "after", "reference": "clean"}
    return {
        caption: picture_uri(resize(image[top : top + width, left : left + width], _PICTURE_PX))
        for version, caption in captions.items()
        if (image := photograph.versions.get(version)) is not None
    }


def _rankings(rows: pd.DataFrame) -> Iterator[tuple[str, str, pd.Series]]:
    """Each gallery's heading, what it ranks by, and the values. Lower values are worse."""

    def gain(measure: str) -> pd.Series:
        return rows[f"{measure}_enhanced"] - rows[f"{measure}_input"]

    if kinds := names_between(rows, "contrast_", "_input"):
        kept = [rows[f"contrast_{k}_enhanced"] / rows[f"contrast_{k}_input"] for k in kinds]
        yield "Lesions", "least share of contrast kept", pd.concat(kept, axis=1).min(axis=1)
    if "vessel_dice_input" in rows:
        yield "Vessels", "change in Dice", gain("vessel_dice")
    elif "vessel_auroc_input" in rows:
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


def _worst_and_typical(values: pd.Series) -> list[str]:
    order = values.dropna().sort_values(kind="stable").index
    places = [0, 1, 2, *(int(share * (len(order) - 1)) for share in (0.25, 0.5, 0.75, 1))]
    return [order[place] for place in sorted(set(places)) if place < len(order)]


def _whole_pictures(versions: Mapping[str, np.ndarray]) -> dict[str, str]:
    change = versions["enhanced"].astype(np.int16) - versions["input"]
    pictures = {
        "before": versions["input"],
        "after": versions["enhanced"],
        "difference": (128 + _DIFFERENCE_GAIN * change).clip(0, 255).astype(np.uint8),
        "CLAHE": versions["clahe"],
        **({"clean": versions["reference"]} if "reference" in versions else {}),
    }
    return {name: picture_uri(thumbnail(image, _PICTURE_PX)) for name, image in pictures.items()}


def _panels(measures: Mapping[str, Any]) -> Figure:
    columns = min(_COLUMNS, len(measures))
    rows = math.ceil(len(measures) / columns)
    figure = Figure(figsize=(2.8 * columns, 2.2 * rows), layout="constrained")
    for index, (name, measure) in enumerate(measures.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for place, version in enumerate(VERSIONS):
            estimate = measure.get(version, {})
            if estimate.get("value") is not None:
                axes.plot(place, estimate["value"], "o", color=_COLOURS[version])
            if estimate.get("low") is not None:
                axes.vlines(place, estimate["low"], estimate["high"], color=_COLOURS[version])
        axes.set_xticks(range(len(VERSIONS)), map(title, VERSIONS), fontsize="small")
        axes.set_xlim(-0.5, len(VERSIONS) - 0.5)
        axes.set_title(title(name).replace(" contrast", "\ncontrast"), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    return figure
