"""The report on OCT layers: thickness, change, errors, and the scans to look at first."""

import heapq
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpc_retina.report.page import figure_uri, photograph_uri, write_page
from hpc_retina.report.wording import counted, interval
from hpc_retina.store.pictures import line_colour, overlay
from hpc_retina.store.volumes import Volume
from hpc_retina.tasks.oct_thickness import figures
from hpc_retina.tasks.oct_thickness.agreement import ALL
from hpc_retina.tasks.oct_thickness.assessed_set import AssessedSet
from hpc_retina.tasks.oct_thickness.change import MIN_COHORT_FOLLOW_UP_DAYS
from hpc_retina.tasks.oct_thickness.cohort import Cohort, Group
from hpc_retina.tasks.oct_thickness.meanings import ERRORS, THICKNESS
from hpc_retina.tasks.oct_thickness.measurement import SECTORS, Row
from hpc_retina.tasks.oct_thickness.tables import Record

MAX_SHOWN = 12
MAX_SHOWN_PER_VOLUME = 2
"""Unless the set has so few volumes that the gallery would not be filled."""

_PICTURE_PX = (640, 300)
_MARGIN_ROWS = 40
_NOUNS = {"volume": "Rasters", "line": "Line scans", "radial": "Radial scans", "circle": "Circles"}
_ERROR_COLUMNS = {
    "boundaries": {
        "unsigned_px": (2, ""),
        "signed_px": (2, "+"),
        "unsigned_um": (1, ""),
        "within_95": (2, ""),
    },
    "layers": {"dice": (3, "")},
}
"""Each table's measures, with their decimal places and whether a plus sign is shown."""
_NOTES = {
    "edited": "B-scans with lines that you edited",
    "reviewed": "B-scans that you accepted or rejected",
    "followed_eyes": "Eyes with a change per year in change.csv",
    "seen": "Labelled volumes left out of the errors, because the model was trained or validated "
    "on their patient or scan",
    "unmatched": "Labelled volumes left out of the errors, because none of their boundaries has "
    "one of the model's names",
    "in_pixels": "Volumes measured in pixels, because their axial spacing is unknown",
    "with_empty_sectors": "Volumes with empty sectors (the column empty_because says why)",
    "without_scans": "Volumes with no overlay or error, because their B-scans were not found "
    "(see --reference)",
}
"""The summary's sentence for each count that is not zero."""


@dataclass
class WorstCases:
    """The rows of the B-scans and volumes to show, worst first, each with its `position`."""

    data: AssessedSet
    review: Callable[[Volume], Volume]
    """Adds the edits and flags to a stored volume."""
    least_trusted: list[Row] = field(default_factory=list)
    largest_errors: list[Row] = field(default_factory=list)
    volumes: list[Row] = field(default_factory=list)

    def consider(self, record: Record) -> None:
        """Keep those of a volume's rows that are among the worst so far."""

        def worst(kept: list[Row], rows: list[Row], key: Callable[[Row], Any]) -> list[Row]:
            limit = max(MAX_SHOWN_PER_VOLUME, MAX_SHOWN // len(self.data.lines.table))
            new = [row | {"position": record.position} for row in heapq.nlargest(limit, rows, key)]
            return heapq.nlargest(MAX_SHOWN, kept + new, key)

        retina = record.thickness[0]
        if retina["pattern"] == "volume" and "layer" in retina:
            self.volumes = worst(self.volumes, [retina], _incompleteness)
        if record.position in self.data.scan_positions:
            drawn = [row for row in record.scans if "largest_step_px" in row]
            self.least_trusted = worst(self.least_trusted, drawn, _doubt)
            scored = [row for row in drawn if "error_px" in row]
            self.largest_errors = worst(self.largest_errors, scored, lambda row: row["error_px"])

    def volume_of(self, row: Row) -> Volume:
        return self.review(self.data.volume(row["position"]))


def _incompleteness(row: Row) -> tuple[bool, int]:
    return bool(row["empty_because"]), row["flagged_scans"]


def _doubt(row: Row) -> tuple[bool, Any]:
    return row["flagged"], row.get("quality_score", row["largest_step_px"])


def summary_lines(
    facts: Mapping[str, Any], authors: Collection[str], keep_flagged: bool
) -> list[str]:
    """The sentences that the command prints. `authors` are the values of the set's `drawn_by`."""
    counts = facts["counts"]
    volumes, scans = counted(counts["volumes"], "volume"), counted(counts["scans"], "B-scan")
    lines = [f"Measured {volumes} with {scans}."]
    if "scanner" in authors:
        fate = "They are measured all the same" if keep_flagged else "Those stretches are left out"
        lines.append(
            "Flagged B-scans, in which the scanner's ILM or BM does not match the image or which "
            f"you rejected: {counts['flagged']:,}."
            + (f" {fate}; see scans.csv." if counts["flagged"] else "")
        )
    elif "model" in authors:
        fate = "kept in" if keep_flagged else "left out of"
        lines.append(
            f"Flagged B-scans, which are {fate} the thickness: {counts['flagged']:,}; "
            "see scans.csv."
        )
    for comparison, result in facts["errors"].items():
        if "unsigned_px" in (overall := result["boundaries"].get(ALL, {})):
            lines.append(_error_sentence(comparison, result["volumes"], overall))
    return lines + [f"{note}: {counts[name]:,}." for name, note in _NOTES.items() if counts[name]]


def _error_sentence(comparison: str, volumes: int, errors: Mapping[str, Any]) -> str:
    sentence = f"Mean unsigned error, {comparison}, in {volumes:,} of the volumes: "
    sentence += f"{interval(errors['unsigned_px'], 2)} px"
    if "unsigned_um" in errors:
        sentence += f", or {interval(errors['unsigned_um'], 1)} µm"
    if missed := errors["missed"]["value"]:
        sentence += f". It omits the {missed:.1%} of labelled points that have no line"
    return sentence + "."


def write_report(
    path: Path, facts: Mapping[str, Any], summary: Sequence[str], cohort: Cohort, worst: WorstCases
) -> None:
    """Write the page, and beside it each figure as a PDF."""
    errors = volumes = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an id in another script
        groups = _thickness_sections(facts["thickness"], cohort, path)
        if facts["errors"]:
            errors = figure_uri(figures.errors(facts["errors"]), path.with_name("errors.pdf"))
        if worst.volumes:
            maps = figures.volume_maps([(row, worst.volume_of(row)) for row in worst.volumes])
            volumes = figure_uri(maps, path.with_name("volumes.pdf"))
        shown = {"least_trusted": worst.least_trusted, "largest_errors": worst.largest_errors}
        galleries = {
            stem: _gallery(rows, worst, path.with_name(f"{stem}.pdf"))
            for stem, rows in shown.items()
            if rows
        }
    write_page(
        path,
        "tasks/oct_thickness/report.html",
        title=f"Retinal layers: {path.parent.name}",
        summary=summary,
        groups=groups,
        changes=[_section(group) for group in facts["change"]],
        follow_up_days=MIN_COHORT_FOLLOW_UP_DAYS,
        comparisons=facts["errors"],
        errors=errors,
        error_columns=_ERROR_COLUMNS,
        error_meanings=ERRORS,
        thickness_meanings=THICKNESS,
        volumes=volumes,
        galleries=galleries,
    )


def _group_of(described: Mapping[str, Any]) -> Group:
    return Group(*(described[name] for name in Group._fields))


def _section(described: Mapping[str, Any]) -> dict[str, Any]:
    """The heading, columns and rows of one group's table."""
    group = _group_of(described)
    size = f" of about {group.diameter_mm} mm" if group.diameter_mm else ""
    unit = figures.UNITS[group.unit]
    filled = {name for layer in described["layers"].values() for name in layer}
    return {
        "heading": f"{_NOUNS[group.pattern]}{size}, from the {group.drawn_by}'s lines, in {unit}",
        "columns": [name for name in (*SECTORS, "volume_mm3") if name in filled] or ["mean"],
        "layers": described["layers"],
    }


def _thickness_sections(
    groups: Sequence[Mapping[str, Any]], cohort: Cohort, page: Path
) -> list[dict[str, Any]]:
    sections = []
    stems: list[str] = []
    for described in groups:
        group = _group_of(described)
        section = _section(described) | {"figure": None}
        if maps := cohort.maps.get(group):
            if group.pattern == "circle":
                stem, figure = "profiles", figures.profiles(maps, group.unit)
            else:
                stem, figure = "maps", figures.mean_maps(maps, group.unit)
            pdf = f"{stem}-{stems.count(stem) + 1}.pdf" if stem in stems else f"{stem}.pdf"
            stems.append(stem)
            section |= {"pdf": pdf, "figure": figure_uri(figure, page.with_name(pdf))}
        sections.append(section)
    return sections


def _gallery(rows: Sequence[Row], worst: WorstCases, pdf: Path) -> list[dict[str, Any]]:
    pictures = []
    cards = []
    volumes = {row["position"]: row for row in rows}
    lines = {position: _lines_of(worst.volume_of(row)) for position, row in volumes.items()}
    for row in rows:
        names, boundaries = lines[row["position"]]
        source = worst.data.bscan(row["position"], row["scan"])
        is_segmentation = worst.data.lines.kind == "segmentation"
        labels = source.boundaries if is_segmentation else source.second_boundaries
        assert source.bscans is not None
        dotted = None if labels is None else labels[0]
        pictures.append(_picture(source.bscans[0], boundaries[row["scan"]], dotted, row["flagged"]))
        cards.append(
            {
                "caption": _caption(row),
                "flag": row["reason"],
                "picture": photograph_uri(pictures[-1]),
                "key": [(name, line_colour(k)) for k, name in enumerate(names)],
            }
        )
    captions = [f"{card['caption']}{'; flagged' if card['flag'] else ''}" for card in cards]
    figures.save_pictures(pictures, captions, pdf)
    return cards


def _lines_of(volume: Volume) -> tuple[Sequence[str], np.ndarray]:
    """Only these are kept, so that the pixels of several volumes are never in memory at once."""
    assert volume.boundaries is not None
    return volume.boundary_names, volume.boundaries


def _caption(row: Row) -> str:
    parts = [f"{row['id']}, B-scan {row['scan']}"]
    if "error_px" in row:
        parts.append(f"error {row['error_px']:.1f} px")
    if "quality_score" in row:
        parts.append(f"score {row['quality_score']:.1f}")
    elif "error_px" not in row:
        parts.append(f"largest step {row['largest_step_px']:.0f} px")
    if row["edited"]:
        parts.append("edited")
    return "; ".join(parts)


def _picture(
    bscan: np.ndarray, lines: np.ndarray, labels: np.ndarray | None, flagged: bool
) -> np.ndarray:
    """The rows around the lines, or all of a flagged scan, whose lines may miss the retina."""
    dotted = lines[:0] if labels is None else labels
    rows = np.concatenate([lines, dotted])
    top, end = 0, len(bscan)
    if np.isfinite(rows).any() and not flagged:
        top = int(np.clip(np.nanmin(rows) - _MARGIN_ROWS, 0, len(bscan) - 1))
        end = max(top + 1, int(np.nanmax(rows)) + _MARGIN_ROWS)
    return overlay(bscan[top:end], lines - top, _PICTURE_PX, dotted - top)
