"""Adding what a file does not state, from flags, a recipe or a table: spacing, pattern and order.

A table's row is about one eye, so it corrects the header. Flags and recipes only fill gaps.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from hpc_retina.errors import UserError
from hpc_retina.ingest.catalogue import Item
from hpc_retina.ingest.oct.config import MAX_UM, MIN_UM, Scans
from hpc_retina.ingest.oct.frames import SPACING_TOLERANCE, Reading, with_spacing
from hpc_retina.ingest.oct.geometry import order_of, raster_step
from hpc_retina.store.volumes import VISIT_DAYS, Spacing, Volume

HUMAN_UM_PER_DEGREE = (210, 420)
"""Eyes from 18 to 34 mm long. A Spectralis's two densities differ by as much, a factor of two."""
_FLAG_TOLERANCE = 0.02


def check_table_facts(items: Sequence[Item]) -> None:
    """Refuse a spacing or a visit in the label tables that is not a plausible number."""
    for item in items:
        for name in (*MAX_UM, VISIT_DAYS):
            value = item.labels.get(name, -1)
            if isinstance(value, str):  # one such cell makes text of the whole column
                wrong = value != "" and not value.replace(".", "", 1).isdigit()
            elif name == VISIT_DAYS:
                wrong = value < 0 and value != -1
            else:
                wrong = value != -1 and (value < MIN_UM or value > MAX_UM[name])
            if wrong:
                wanted = "days since the patient's first visit"
                if name != VISIT_DAYS:
                    wanted = f"micrometres from {MIN_UM} to {MAX_UM[name]}"
                raise UserError(
                    f"The {name} of {item.entry.name} is {value!r}.\n"
                    f"Write a number of {wanted}, or empty the cell."
                )


def apply_facts(readings: Sequence[Reading], recipe: Scans, item: Item) -> list[Reading]:
    """The volumes of one file, completed from its recipe and its row of the label tables."""
    listed = Spacing(*(_listed(item, name) for name in Spacing._fields))
    if len({r.volume.shape for r in readings if r.volume.pattern == "volume"}) > 1:
        listed = listed._replace(between_scans_um=None)  # it could be meant for any of them
    laterals = _lateral_spacings(readings, recipe, item)
    completed = []
    for reading, lateral_um in zip(readings, laterals, strict=True):
        stated = reading.volume.spacing
        between_um = stated.between_scans_um
        if between_um and lateral_um and stated.lateral_um:
            between_um *= lateral_um / stated.lateral_um
        if reading.volume.positions is None:  # otherwise they give the distance
            between_um = between_um or recipe.between_scans_um
        spacing = Spacing(
            listed.axial_um or stated.axial_um or recipe.axial_um,
            lateral_um,
            listed.between_scans_um or between_um,
        )
        volume = _with_pattern(reading.volume, spacing, recipe)
        eye = volume.laterality or str(item.labels.get("laterality") or item.fallback.eye or "")
        volume = _with_order(replace(volume, laterality=eye), recipe)
        completed.append(reading._replace(volume=with_spacing(volume, spacing)))
    return completed


def _listed(item: Item, name: str) -> float | None:
    value = item.labels.get(name, 0)
    return float(value) if not isinstance(value, str) and value > 0 else None


def _lateral_spacings(readings: Sequence[Reading], recipe: Scans, item: Item) -> list[float | None]:
    """A given spacing is that of the file's rasters, or else of its straight scans. The file's
    other scans are in proportion."""
    stated = [reading.volume.spacing.lateral_um for reading in readings]
    in_degrees = any(reading.pitch_in_degrees for reading in readings)
    listed_um = _listed(item, "lateral_um")
    um_per_degree = _listed(item, "um_per_degree") or recipe.um_per_degree
    if in_degrees and um_per_degree and not listed_um:
        return [um_per_degree * reading.pitch or None for reading in readings]
    given_um = listed_um or recipe.lateral_um
    if not given_um or (all(stated) and not listed_um):
        return stated
    rasters = [reading for reading in readings if reading.volume.pattern == "volume"]
    straight = [reading for reading in readings if reading.volume.pattern != "circle"]
    pitches = [reading.pitch for reading in rasters or straight or readings]
    if in_degrees and all(pitches) and not (listed_um and _all_close(pitches)):
        pitches = _pitches_of_a_human_eye(pitches, given_um, item.entry.name)
    if not _all_close(pitches):
        raise UserError(
            f"The scans in {item.entry.name} differ in their lateral spacing, so {given_um:g} um "
            "cannot hold for them all.\nLeave that spacing out, or for an E2E file give "
            "--um-per-degree instead."
        )
    spacings = []
    for reading, stated_um in zip(readings, stated, strict=True):
        scale = reading.pitch / pitches[0] if pitches[0] else float(not reading.pitch)
        scaled_um = scale * given_um or None
        spacings.append(scaled_um or stated_um if listed_um else stated_um or scaled_um)
    return spacings


def _all_close(pitches: Sequence[float]) -> bool:
    return max(pitches) <= min(pitches) * (1 + SPACING_TOLERANCE)


def _pitches_of_a_human_eye(pitches: Sequence[float], lateral_um: float, name: str) -> list[float]:
    """Those of the degrees between columns for which `lateral_um` can have been meant."""
    low, high = HUMAN_UM_PER_DEGREE
    if possible := [pitch for pitch in pitches if low <= lateral_um / pitch < high]:
        return possible
    raise UserError(
        f"A lateral spacing of {lateral_um:g} um does not fit {name}: it would make a degree "
        f"{lateral_um / pitches[0]:.0f} um wide, and in a human eye it is about 290.\n"
        "Its B-scans may be of another density than the others. Give --um-per-degree in place of "
        "--lateral-um, since that holds for every density."
    )


def _with_pattern(volume: Volume, spacing: Spacing, recipe: Scans) -> Volume:
    """B-scans without positions are line scans until the user says otherwise."""
    if volume.positions is not None or volume.pattern != "line":
        return volume
    if recipe.scan_pattern in ("circle", "radial"):
        return replace(volume, pattern=recipe.scan_pattern)
    scans = volume.shape[0]
    even = recipe.scan_pattern == "volume" or (spacing.between_scans_um and not recipe.scan_pattern)
    if even and scans > 1 and recipe.volume_scans in (None, scans):
        return replace(volume, pattern="volume")
    return volume


def _with_order(volume: Volume, recipe: Scans) -> Volume:
    if volume.positions is not None:
        return replace(volume, order=order_of(volume) if volume.pattern == "circle" else "")
    order = volume.order or recipe.scan_order or ""
    pattern_of_order = "circle" if order.isupper() else "volume"
    return replace(volume, order=order if volume.pattern == pattern_of_order else "")


def flag_holds(name: str, value: object, reading: Reading) -> bool:
    """Whether a completed volume has the value that the flag `name` gives."""
    volume = reading.volume
    if name in Spacing._fields:
        spacing = getattr(volume.spacing, name) or 0
        return math.isclose(spacing, float(str(value)), rel_tol=_FLAG_TOLERANCE)
    if name == "um_per_degree":
        return reading.pitch_in_degrees
    if name == "scan_pattern":
        return volume.pattern == value
    if volume.pattern == "volume" and volume.positions is not None:
        downwards = raster_step(volume.positions)[1] > 0
        return value == ("superior-first" if downwards else "inferior-first")
    return volume.order == value
