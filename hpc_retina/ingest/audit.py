"""The summary of a new set: its labels, their problems, and duplicates."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from hpc_retina.ingest.catalogue import Catalogue
from hpc_retina.metrics.duplicates import earlier_copies
from hpc_retina.store.tables import CODES, UNKNOWN, write_csv

DUPLICATES, LABEL_PROBLEMS = "duplicates.csv", "label_problems.csv"
_PROBLEMS = {
    "row without an image": "Label rows without an image",
    "image without a row": "Images without a label row",
    "tables disagree": "Labels left unknown because the tables disagree",
    "other eye": "Labels left unknown because the row gives them only for the other eye",
    "patient in two folders": "Files moved to another split, because their patient is also in "
    "that split's folder",
    "eye differs": "Files whose header states another eye than their name or row, and is believed",
    "patient differs": "Files whose name or row makes a new patient of someone in another file's "
    "header, so that one person may be both trained and scored on",
}


def audit(out: Path, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
    """Write the lists of problems into `out`, and return sentences for the summary."""
    notes = [_counts(table, name) for name in ("quality", "dr_grade") if table[name].max() >= 0]
    notes += catalogue.notes
    if fallbacks := (~table["circle_found"]).sum():
        notes.append(
            f"Images without a circle, cropped to their lit area: {fallbacks:,} "
            "(--where circle_found=false selects them)."
        )
    return notes + _problems(out, table, catalogue)


def audit_scans(out: Path, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
    """As `audit`, for a set of OCT scans."""
    patterns = ", ".join(
        f"{count:,} {name}" for name, count in table["pattern"].value_counts().items()
    )
    notes = [f"Scan patterns: {patterns}."]
    for author, count in table.groupby("drawn_by")["labelled_scans"].sum().items():
        if count:
            notes.append(f"B-scans with a {author}'s boundaries: {count:,}.")
    rasters = table[table["pattern"] == "volume"]
    gaps = {
        "axial spacing, which are measured in pixels (see --axial-um)": table["axial_um"].isna(),
        "lateral spacing or distance between B-scans, which get no ETDRS sectors (see "
        "--lateral-um and --between-scans-um)": rasters[["lateral_um", "between_scans_um"]]
        .isna()
        .any(axis=1),
        "stated eye, which get no nasal or temporal sectors (see --labels)": table["laterality"]
        == "",
    }
    notes += [
        f"Volumes with no {what}: {rows.sum():,}." for what, rows in gaps.items() if rows.any()
    ]
    return notes + catalogue.notes + _problems(out, table, catalogue)


def _problems(out: Path, table: pd.DataFrame, catalogue: Catalogue) -> list[str]:
    for name in (DUPLICATES, LABEL_PROBLEMS):  # from before an append
        (out / name).unlink(missing_ok=True)
    divided = (table.groupby("patient")["split"].nunique() > 1).sum()
    notes = [f"Patients who are in two of the given splits: {divided:,}."] if divided else []
    return notes + _label_problems(out, catalogue) + _duplicates(out, table, catalogue.noun)


def _counts(table: pd.DataFrame, column: str) -> str:
    names = {UNKNOWN: "unknown", **dict(enumerate(CODES.get(column, ())))}
    counts = table[column].value_counts().sort_index().to_dict()
    parts = (f"{count:,} {names.get(int(str(c)), f'of grade {c}')}" for c, count in counts.items())
    return f"{column}: {', '.join(parts)}."


def _label_problems(out: Path, catalogue: Catalogue) -> list[str]:
    if not catalogue.problems:
        return []
    columns = ["problem", "file", "detail"]
    write_csv(out / LABEL_PROBLEMS, pd.DataFrame(catalogue.problems, columns=columns))
    files = defaultdict(list)
    for kind, file, _ in catalogue.problems:
        files[kind].append(file)
    return [
        f"{_PROBLEMS[kind]}: {len(names):,} (first: {names[0]}); see {LABEL_PROBLEMS}."
        for kind, names in files.items()
    ]


def _duplicates(out: Path, table: pd.DataFrame, noun: str) -> list[str]:
    if not (originals := earlier_copies(table["fingerprint"])):
        return []
    copy, original = table.iloc[list(originals)], table.iloc[list(originals.values())]

    def differ(column: str) -> pd.Series:
        if column not in table:
            return pd.Series(False, range(len(copy)))
        one, other = copy[column].reset_index(drop=True), original[column].reset_index(drop=True)
        return (one != other) & (one != UNKNOWN) & (other != UNKNOWN)

    pairs = pd.DataFrame(
        {
            "id": copy["id"].to_numpy(),
            "duplicate_of": original["id"].to_numpy(),
            "splits_differ": differ("split"),
            "labels_differ": differ("quality") | differ("dr_grade"),
        }
    )
    write_csv(out / DUPLICATES, pairs)
    return [
        f"Duplicate {noun}s: {len(pairs):,}, of which {pairs['splits_differ'].sum():,} in "
        f"another split and {pairs['labels_differ'].sum():,} with other labels; see {DUPLICATES}. "
        "Scores leave out duplicates of training images."
    ]
