"""Which images a score must leave out, because a model was trained or validated on their patient.

Two rows are of one person if they show one photograph, or have one patient id in one cohort. Where
either cohort is not stated, equal ids may be one person, and are treated as one. An image without
a known patient matches only by its pixels.
"""

from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hpc_retina.errors import UserError
from hpc_retina.metrics.duplicates import matches_any
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.runs import SEEN, Run, Seen
from hpc_retina.store.sets import ShardedSet

SEEN_BY_ENHANCER = "seen_by_enhancer"
_IDENTIFYING = ["patient", "patient_known", "fingerprint", SEEN_BY_ENHANCER]
_SHARDS_AT_ONCE = 50


class Overlap(IntEnum):
    """Why a row may not be scored. Where several reasons hold, the highest counts."""

    NONE = 0
    TEST_IN_CROSS_VALIDATION = 1
    PATIENTS_UNLISTED = 2
    SAME_ID = 3
    MARKED_BY_ENHANCE = 4
    SAME_PATIENT = 5


def record_seen(table: pd.DataFrame, cohort: str = "") -> Seen:
    """The patients and photographs of these rows, which are of a set of `cohort`."""
    ids = sorted(set(table["patient"][_matched_by_id(table)]))
    fingerprints = list(table.get("fingerprint", ()))
    if cohort:
        return Seen(fingerprints=fingerprints, cohorts={cohort: ids})
    return Seen(patients=ids, fingerprints=fingerprints)


class OverlapFinder:
    """Compares the rows of a set of `cohort` with what models have `seen`."""

    def __init__(self, seen: Iterable[Seen], cohort: str = "", other_cohort: bool = False) -> None:
        self._fingerprints: list[str] = []
        self._by_id: dict[str, Overlap] = {}
        self._by_person: dict[tuple[bool, str], Overlap] = {}
        for part in seen:
            self._fingerprints += part.fingerprints
            for their_cohort, ids in {"": part.patients, **part.cohorts}.items():
                if cohort and patient_key(cohort) == patient_key(their_cohort):
                    self._by_id |= dict.fromkeys(map(patient_key, ids), Overlap.SAME_PATIENT)
                elif not (other_cohort or (cohort and their_cohort)):
                    for name in ids:
                        self._by_id.setdefault(patient_key(name), Overlap.SAME_ID)

    def search(self, table: pd.DataFrame) -> None:
        """Note the people in these rows whom a duplicate, or an enhancer's mark, gives away."""
        if SEEN_BY_ENHANCER in table:
            for person in _people(table[table[SEEN_BY_ENHANCER].astype(bool)]):
                self._by_person.setdefault(person, Overlap.MARKED_BY_ENHANCE)
        if self._fingerprints and "fingerprint" in table:
            duplicates = table[matches_any(table["fingerprint"], self._fingerprints)]
            self._by_person |= dict.fromkeys(_people(duplicates), Overlap.SAME_PATIENT)

    def overlaps(self, table: pd.DataFrame) -> NDArray[np.int64]:
        """The `Overlap` of each row. Call `search` first, with every row of the set."""
        by_person = [self._by_person.get(person, Overlap.NONE) for person in _people(table)]
        by_id = [self._by_id.get(patient_key(name), Overlap.NONE) for name in table["patient"]]
        return np.maximum(by_person, np.where(_matched_by_id(table), by_id, 0)).astype(np.int64)


class SeenPatients:
    """The patients of a set that `runs`, or an enhancer behind it, were trained or validated on.

    `other_cohort` is the user's statement that the set's patients are other people than the runs'.
    The whole set's table is read, whatever its filter: any one image can give its patient away.

    A run of a cross-validation is scored on its own fold, and not on the test split as well.
    """

    def __init__(
        self, images: ShardedSet, runs: Collection[Run], other_cohort: bool = False
    ) -> None:
        self._images, self._runs, self._other_cohort = images, runs, other_cohort
        trained_here = [r for r in runs if images.identity in _recipe(r)["inputs"].get("data", ())]
        for run in trained_here if other_cohort else ():
            # On its own set, the statement can only be about the unlisted patients of a parent.
            if not (run.seen and run.seen.others):
                raise UserError(
                    f"{run.path} was trained on {images.path}, so that is not another cohort.\n"
                    "Leave out --other-cohort."
                )
        seen = [run.seen for run in runs if run.seen]
        self._finder = OverlapFinder(seen, images.cohort, other_cohort and not trained_here)
        for start in range(0, len(images.shards), _SHARDS_AT_ONCE):
            shards = range(len(images.shards))[start : start + _SHARDS_AT_ONCE]
            tables = [images.all_rows(shard).filter(items=_IDENTIFYING) for shard in shards]
            if tables := [table for table in tables if len(table)]:
                self._finder.search(pd.concat(tables))
        has_fold = any(_recipe(run)["settings"].get("fold") for run in runs)
        self._cross_validates = has_fold and any(
            self._finder.overlaps(table[table["split"] != "test"]).any()
            for table in map(images.shard_table, images.shard_counts)
        )

    def among(self, table: pd.DataFrame) -> NDArray[np.bool_]:
        """Which of these rows of the set no score may include."""
        return np.asarray(self._overlaps(table) != Overlap.NONE)

    def notes(self, table: pd.DataFrame) -> list[str]:
        """Sentences for a result: how many of these rows of the set are left out, and why."""
        counts = np.bincount(self._overlaps(table), minlength=len(Overlap))
        notes = []
        if count := counts[Overlap.SAME_PATIENT]:
            notes.append(
                "Left out, since a model was trained or validated on their patient or a duplicate: "
                f"{count:,}."
            )
        if count := counts[Overlap.MARKED_BY_ENHANCE]:
            notes.append(
                "Left out, since the enhancer was or may have been trained or validated on their "
                f"patient: {count:,}."
            )
        if count := counts[Overlap.SAME_ID]:
            notes.append(
                "Left out, since their patient id is also the id of one of a model's training "
                f"patients, and nothing says whether that is the same person: {count:,}. If these "
                "are other people, pass --other-cohort, or give each set its own `ingest --cohort "
                "NAME` before training."
            )
        if count := counts[Overlap.PATIENTS_UNLISTED]:
            notes.append(f"Left out, since a model's patients are not all known: {count:,}.")
        if count := counts[Overlap.TEST_IN_CROSS_VALIDATION]:
            notes.append(
                f"Left out, since a cross-validation does not use the test split: {count:,}. To "
                "score only those, pass --where split=test."
            )
        if self._images.manifest["recipe"]["settings"].get("other_cohort"):
            notes.append(
                f"When {self._images.path.name} was made, the user stated that its patients are "
                "not the model's."
            )
        return notes + run_notes(self._runs, self._other_cohort)

    def _overlaps(self, table: pd.DataFrame) -> NDArray[np.int64]:
        unlisted = np.zeros(len(table), bool)
        for run in () if self._other_cohort else self._runs:
            if not run.seen:
                unlisted[:] = True
            elif run.seen.others:
                unlisted |= (table["split"] != "test").to_numpy()
        overlaps = np.maximum(self._finder.overlaps(table), unlisted * Overlap.PATIENTS_UNLISTED)
        if self._cross_validates:
            is_test = (table["split"] == "test").to_numpy()
            overlaps = np.maximum(overlaps, is_test * Overlap.TEST_IN_CROSS_VALIDATION)
        return np.asarray(overlaps, np.int64)


def _recipe(run: Run) -> Mapping[str, Any]:
    return run.manifest["recipe"]


def run_notes(runs: Collection[Run], other_cohort: bool) -> list[str]:
    """Sentences on what is not known of the runs' patients, or on what the user has stated."""
    notes = []
    if other_cohort:
        notes.append("The user stated that none of these patients is one of a model's.")
    advice = "If none of these patients is one of the model's, state that with --other-cohort."
    for run in runs:
        if not run.seen and other_cohort:
            notes.append(f"{run.path} has no {SEEN}, so duplicates could not be looked for.")
        elif not run.seen:
            notes.append(
                f"{run.path} has no {SEEN}, so any image may be one that it trained on, and none "
                f"can be scored. {advice}"
            )
        elif run.seen.others and not other_cohort:
            notes.append(
                f"The patients behind {run.path}'s synthetic images or --init run are not known, "
                f"so only the test split is scored. {advice}"
            )
    return notes


def _patient_known(table: pd.DataFrame) -> NDArray[np.bool_]:
    return np.asarray(table.get("patient_known", np.ones(len(table))), bool)


def _matched_by_id(table: pd.DataFrame) -> NDArray[np.bool_]:
    """Rows with a known patient, and rows that have no fingerprint to be matched by instead."""
    no_fingerprint = np.asarray(table.get("fingerprint", "") == "", bool)
    return _patient_known(table) | no_fingerprint


def _people(table: pd.DataFrame) -> list[tuple[bool, str]]:
    """Who each row is, within its set. An image without a known patient is a person of its own."""
    rows = zip(_patient_known(table).tolist(), table["patient"], strict=True)
    return [(known, patient_key(name) if known else name) for known, name in rows]
