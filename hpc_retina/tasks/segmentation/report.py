"""The report on segmented photographs: scores, the spread of each measure, and overlays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import ImageColor
from scipy import ndimage

from hpc_retina.config.masks import MaskKind
from hpc_retina.config.meanings import meaning_of
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.report.page import photograph_uri, write_page
from hpc_retina.report.wording import significant
from hpc_retina.store.pictures import thumbnail
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.segmentation.meanings import IMAGE_MEASURES, SCORES

_WORST, _TYPICAL, _PICTURE_PX = 8, 2, 1024
_COLOURS = ("#00e5ff", "#76ff03", "#ffffff", "#2962ff", "#e040fb", "#ffea00")
_ERRORS = {
    "predicted and drawn": "#ffffff",
    "drawn, but missed": "#ffea00",
    "predicted, but not drawn": "#00b0ff",
}


def write_segmentation_report(
    path: Path,
    images: ImageSet,
    kinds: Mapping[str, MaskKind],
    table: pd.DataFrame,
    facts: Mapping[str, Any],
) -> None:
    """`table` has a row for each image: its measures, its `id` and its `position` in `images`."""
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(kinds)}
    ranked, order = _worst_first(table, list(facts["masks"]))
    middle = max(len(ranked) // 2, _WORST)
    groups = {
        "The worst cases": ranked[:_WORST],
        "Typical cases": ranked[middle : middle + _TYPICAL],
    }
    cases = {
        heading: [
            _case(images, kinds, colours, row, list(facts["masks"]))
            for row in rows.to_dict("records")
        ]
        for heading, rows in groups.items()
    }
    write_page(
        path,
        "tasks/segmentation/report.html",
        title=f"Segmentation: {images.path.name}",
        **facts,
        size=images.size,
        measures=[_spread(table[name]) for name in table if meaning_of(IMAGE_MEASURES, str(name))],
        measure_meanings=IMAGE_MEASURES,
        score_names=list(
            dict.fromkeys(n for mask in facts["masks"].values() for n in mask["scores"])
        ),
        score_meanings=SCORES,
        order=order,
        cases=cases,
        legend=_ERRORS if facts["masks"] else colours,
    )


def _worst_first(table: pd.DataFrame, scored: list[str]) -> tuple[pd.DataFrame, str]:
    """The rows to choose cases from, and a sentence that says how they are ordered."""
    if scored:
        rank = table[[f"{name}_dice" for name in scored]].astype(float).mean(axis=1)
        order = "The images with the lowest Dice come first."
        return table.loc[rank.dropna().sort_values(kind="stable").index], order
    if "vessel_length_fw" in table:
        order = "The images with the least vessel come first. They are often poor photographs."
        return table.sort_values("vessel_length_fw", kind="stable"), order
    rank = -table.filter(like="_field_share").sum(axis=1)
    if "disc_diameter_fw" in table:
        rank -= table["disc_diameter_fw"].isna()
    order = "Any images without an optic disc come first, and then those with the most marked."
    return table.loc[rank.sort_values(kind="stable").index], order


def _spread(column: pd.Series) -> dict[str, Any]:
    values = column.astype(float).dropna()
    digits = 4 if "tortuosity" in str(column.name) else 3  # it lies close to 1
    quartiles = [
        significant(value, digits) for value in values.quantile([0.25, 0.5, 0.75]).dropna()
    ]
    return {"name": column.name, "quartiles": quartiles, "empty": len(column) - len(values)}


def _case(
    images: ImageSet,
    kinds: Mapping[str, MaskKind],
    colours: Mapping[str, str],
    row: Mapping[Any, Any],
    scored: list[str],
) -> dict[str, str]:
    position = row["position"]
    photograph = images.image(position)
    predicted = {name: as_mask(images.prediction(name, position)) for name in kinds}
    dices = {name: row[f"{name}_dice"] for name in scored if pd.notna(row[f"{name}_dice"])}
    if dices:
        drawn = {name: images.annotation(name, position) for name in dices}
        agreed, missed, extra = (
            np.any([select(predicted[name], drawn[name]) for name in dices], axis=0)
            for select in (np.logical_and, np.less, np.greater)
        )
        layers = list(zip((agreed, missed, extra), _ERRORS.values(), strict=True))
    else:
        layers = [(_marks(mask, kinds[name]), colours[name]) for name, mask in predicted.items()]
    overlay = (photograph * 0.7).astype(np.uint8)
    for mask, colour in layers:
        overlay[mask] = ImageColor.getrgb(colour)
    return {
        "id": row["id"],
        "scores": ", ".join(f"{name} {dice:.3f}" for name, dice in dices.items()),
        "photograph": photograph_uri(thumbnail(photograph, _PICTURE_PX)),
        "overlay": photograph_uri(thumbnail(overlay, _PICTURE_PX)),
    }


def _marks(mask: np.ndarray, kind: MaskKind) -> np.ndarray:
    """Vessels are filled. Anything else is outlined, so that what lies inside can be judged."""
    if kind == "vessels":
        return mask
    return np.asarray(ndimage.binary_dilation(mask, iterations=max(1, len(mask) // 400)) & ~mask)
