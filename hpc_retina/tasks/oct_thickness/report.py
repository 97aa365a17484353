"""The report on OCT boundaries: thickness, errors, and the scans to look at first."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hpc_retina.report.page import figure_uri, write_page
from hpc_retina.report.wording import interval
from hpc_retina.store.pictures import line_colour, overlay
from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness import figures
from hpc_retina.tasks.oct_thickness.agreement import ALL
from hpc_retina.tasks.oct_thickness.cohort import Cohort, Group
from hpc_retina.tasks.oct_thickness.measurement import SECTORS, Row

_PICTURE_PX = (640, 300)
_MARGIN_ROWS = 40
_NOUNS = {"volume": "Rasters", "line": "Line scans", "radial": "Radial scans", "circle": "Circles"}


@dataclass
class Exhibits:
    """The rows of the scans and volumes to show, worst first, each with its `position`."""

    scan_of: Callable[[int, int], tuple[Volume, Volume]]
    """The assessed lines, and the B-scan with its labels."""
    volume_of: Callable[[int], Volume]
    doubtful: list[Row] = field(default_factory=list)
    erring: list[Row] = field(default_factory=list)
    volumes: list[Row] = field(default_factory=list)


def layer_summary(facts: Mapping[str, Any], segmented: bool, keep_flagged: bool) -> list[str]:
    counts = facts["counts"]
    lines = [f"Measured {counts['volumes']:,} volumes with {counts['scans']:,} B-scans."]
    if segmented:
        fate = "kept in" if keep_flagged else "left out of"
        lines.append(
            f"Flagged B-scans, which are {fate} the thickness: {counts['flagged']:,}; "
            "see scans.csv."
        )
    for comparison, own in facts["errors"].items():
        overall = own["boundaries"].get(ALL, {})
        if "unsigned_px" in overall:
            in_um = (
                f", or {interval(overall['unsigned_um'], 1)} um" if "unsigned_um" in overall else ""
            )
            missed = overall["missed"]["value"]
            lines.append(
                f"Mean unsigned error, {comparison}, in {own['volumes']:,} of the volumes: "
                f"{interval(overall['unsigned_px'], 2)} px{in_um}."
                + (
                    f" It omits the {missed:.1%} of labelled points that have no line."
                    if missed
                    else ""
                )
            )
    notes = {
        "seen": "Labelled volumes left out of the errors, as the model was fitted or selected "
        "on their patient or scan",
        "unmatched": "Labelled volumes left out of the errors, as no boundary has one of the "
        "model's names",
        "in_pixels": "Volumes measured in pixels, as their axial spacing is unknown",
        "with_empty_sectors": "Volumes with empty sectors (the column empty_because says why)",
        "without_scans": "Volumes with no overlay or error, as their B-scans were not found "
        "(see --reference)",
    }
    return lines + [f"{note}: {counts[name]:,}." for name, note in notes.items() if counts[name]]


def write_layers_report(
    path: Path, facts: Mapping[str, Any], summary: Sequence[str], cohort: Cohort, exhibits: Exhibits
) -> None:
    groups: list[dict[str, Any]] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an id in another script
        for described in facts["thickness"]:
            group = Group(*(described[name] for name in Group._fields))
            own = {"heading": _heading(group), "layers": described["layers"], "figure": None}
            filled = {name for layer in described["layers"].values() for name in layer}
            own["columns"] = [name for name in SECTORS if name in filled] or ["mean"]
            if shapes := cohort.shapes.get(group):
                draw, stem = (
                    (figures.profiles, "profiles")
                    if group.pattern == "circle"
                    else (figures.mean_maps, "maps")
                )
                earlier = sum(str(one.get("pdf")).startswith(stem) for one in groups)
                own["pdf"] = f"{stem}-{earlier + 1}.pdf" if earlier else f"{stem}.pdf"
                own["figure"] = figure_uri(draw(shapes, group.unit), path.with_name(own["pdf"]))
            groups.append(own)
        errors = volumes = None
        if facts["errors"]:
            errors = figure_uri(figures.errors(facts["errors"]), path.with_name("errors.pdf"))
        if exhibits.volumes:
            maps = figures.own_maps(
                [(row, exhibits.volume_of(row["position"])) for row in exhibits.volumes]
            )
            volumes = figure_uri(maps, path.with_name("volumes.pdf"))
        galleries = {
            stem: _gallery(rows, exhibits, path.with_name(f"{stem}.pdf"))
            for stem, rows in (
                ("least_trusted", exhibits.doubtful),
                ("largest_errors", exhibits.erring),
            )
            if rows
        }
    write_page(
        path,
        "tasks/oct_thickness/report.html",
        title=f"Retinal layers: {path.parent.name}",
        summary=summary,
        groups=groups,
        comparisons=facts["errors"],
        errors=errors,
        volumes=volumes,
        galleries=galleries,
    )


def _heading(group: Group) -> str:
    size = f" of about {group.diameter_mm} mm" if group.diameter_mm else ""
    unit = figures.UNITS[group.unit]
    return f"{_NOUNS[group.pattern]}{size}, from the {group.drawn_by}'s lines, in {unit}"


def _gallery(rows: Sequence[Row], exhibits: Exhibits, pdf: Path) -> list[dict[str, Any]]:
    pictures, cards = [], []
    for row in rows:
        found, source = exhibits.scan_of(row["position"], row["scan"])
        pictures.append(_picture(found, source))
        marks = [f"{row['id']}, B-scan {row['scan']}"]
        if "error_px" in row:
            marks.append(f"error {row['error_px']:.1f} px")
        if "quality_score" in row:
            marks.append(f"score {row['quality_score']:.1f}")
        elif "error_px" not in row:
            marks.append(f"largest step {row['largest_step_px']:.0f} px")
        cards.append(
            {
                "caption": "; ".join(marks),
                "flag": row.get("reason", ""),
                "picture": _jpeg_uri(pictures[-1]),
                "key": [(name, line_colour(k)) for k, name in enumerate(found.boundary_names)],
            }
        )
    captions = [f"{card['caption']}{'; flagged' if card['flag'] else ''}" for card in cards]
    figures.save_pictures(pictures, captions, pdf)
    return cards


def _jpeg_uri(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _picture(found: Volume, source: Volume) -> np.ndarray:
    """The rows around the lines, or all of a flagged scan, whose lines may miss the retina."""
    assert found.boundaries is not None and source.bscans is not None
    lines = found.boundaries[0]
    labels = source.boundaries if found.drawn_by == "model" else source.second_boundaries
    dotted = lines[:0] if labels is None else labels[0]
    rows = np.concatenate([lines, dotted])
    top, end = 0, found.rows
    if np.isfinite(rows).any() and not (found.flagged is not None and found.flagged[0]):
        top = int(np.clip(np.nanmin(rows) - _MARGIN_ROWS, 0, found.rows - 1))
        end = max(top + 1, int(np.nanmax(rows)) + _MARGIN_ROWS)
    return overlay(source.bscans[0, top:end], lines - top, _PICTURE_PX, dotted - top)
