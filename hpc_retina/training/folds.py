"""`train --fold K/N`: cross-validation by patient.

The train and val patients are divided into N folds. A run neither fits nor selects on its own
fold, and the others keep their split. Test patients belong to no fold.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hpc_retina.errors import UserError
from hpc_retina.metrics.duplicates import earlier_copies
from hpc_retina.metrics.leakage import OverlapFinder
from hpc_retina.store.origins import origin_of
from hpc_retina.store.patient_ids import patient_key
from hpc_retina.store.runs import Seen
from hpc_retina.store.sets import ShardedSet


def folds_of(table: pd.DataFrame, count: int) -> dict[str, int]:
    """The fold of each patient, from 1 to `count`. Patients who share a photograph share a fold.

    It comes from a hash of the id, as the split does. So a patient has the same fold in every
    set, at every size and under every filter, and models that build on each other stay apart
    from the same people.
    """
    keys, person_of = np.unique(table["patient"].map(patient_key).to_numpy(), return_inverse=True)
    copies = earlier_copies(table["fingerprint"].fillna("")) if "fingerprint" in table else {}
    links = person_of[list(copies)], person_of[list(copies.values())]
    graph = coo_array((np.ones(len(copies)), links), shape=(len(keys), len(keys)))
    groups = connected_components(graph, directed=False)[1]
    first_of_group = np.unique(groups, return_index=True)[1]
    hashes = (hashlib.sha256(f"fold {keys[at]}".encode()).digest() for at in first_of_group)
    folds = np.array([int.from_bytes(digest[:8]) % count + 1 for digest in hashes])
    return dict(zip(table["patient"], folds[groups[person_of]].tolist(), strict=True))


class HeldOut:
    """Takes the patients of one fold out of the tables of `sets`. Synthetic sets stay whole."""

    def __init__(self, sets: Sequence[ShardedSet], fold: str) -> None:
        self.fold = fold
        number, count = map(int, fold.split("/"))
        self.rows: list[tuple[ShardedSet, pd.DataFrame]] = []
        if not (real := [source for source in sets if not source.manifest.get("synthetic")]):
            if any(origin_of(source.manifest["recipe"]).fold != fold for source in sets):
                raise UserError(
                    "--fold holds out real patients, and every set of --data is synthetic.\n"
                    f"Train the generator with --fold {fold} too."
                )
            return
        whole = pd.concat(
            source.all_rows(shard).filter(items=["patient", "split", "fingerprint"])
            for source in real
            for shard in range(len(source.shards))
        ).dropna(subset="patient")
        folds = folds_of(whole[whole["split"] != "test"], count)
        for source in real:
            table = source.table
            is_held = (table["patient"].map(folds) == number) & (table["split"] != "test")
            self.rows.append((source, table[is_held]))
            source.table = table[~is_held]

    def check(self, seen: Sequence[Seen]) -> list[str]:
        """Sentences that count the fold. It is refused if a model that has `seen` these patients,
        such as the one of --init, leaves nobody to score."""
        if not self.rows:
            return [f"Fold {self.fold} was held out of the generator."]
        total = sum(len(rows) for _, rows in self.rows)
        if not total:
            raise UserError(
                f"No patient falls into fold {self.fold}, since there are too few of them.\n"
                "Use fewer folds, or loosen --where."
            )
        known = 0
        for source, rows in self.rows:
            finder = OverlapFinder(seen, source.cohort)
            finder.search(rows)
            known += int(np.count_nonzero(finder.overlaps(rows)))
        behind = "the --init run, or a model that made the training images or labels"
        if known == total:
            raise UserError(
                f"Nobody in fold {self.fold} could be scored: {behind}, has seen them all.\n"
                f"Train that model with --fold {self.fold} too, or on other patients."
            )
        patients = sum(rows["patient"].nunique() for _, rows in self.rows)
        noun = self.rows[0][0].noun
        notes = [f"Fold {self.fold} is held out: {total:,} {noun} of {patients:,} patients."]
        if known:
            notes.append(f"Of those, {known:,} will not be scored: {behind}, has seen them.")
        if any(part.others for part in seen):
            notes.append(
                f"It is not known who was seen by {behind}. If it was nobody in the fold, state "
                "that with --other-cohort when you score it."
            )
        return notes
