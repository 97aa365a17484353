"""Which images a score must leave out because the model has met them."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from hpc_retina.metrics.duplicates import matches_any
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ShardedSet

SEEN_BY_ENHANCER = "seen_by_enhancer"
_TELLING = ["patient", "fingerprint", SEEN_BY_ENHANCER]
_SHARDS_AT_ONCE = 50


def overlaps(
    table: pd.DataFrame, patients: Collection[str], fingerprints: Collection[str]
) -> np.ndarray:
    """The rows that are of one of `patients`, or of one who has a duplicate of `fingerprints`.

    Another set may know the same person by another name, and one shared image gives them away.
    """
    met = table["patient"].str.casefold().isin({name.casefold() for name in patients})
    if "fingerprint" not in table:
        return met.to_numpy()
    copied = matches_any(list(table["fingerprint"]), list(fingerprints))
    return (met | table["patient"].isin(table["patient"][copied])).to_numpy()


class SeenPatients:
    """The patients of a set that `runs`, or an enhancer behind it, were fitted or selected on.

    It reads the whole set, whatever its filter: any one image can give its patient away.
    """

    def __init__(self, images: ShardedSet, runs: Collection[Run]) -> None:
        seen = [run.seen for run in runs if run.seen]
        self._everyone = len(seen) < len(runs)
        self._all_but_test = any(one.others for one in seen)
        self._names = {name.casefold() for one in seen for name in one.patients}
        known = [code for one in seen for code in one.fingerprints]
        for start in range(0, len(images.shards), _SHARDS_AT_ONCE):
            shards = range(len(images.shards))[start : start + _SHARDS_AT_ONCE]
            tables = [images.all_rows(shard).filter(items=_TELLING) for shard in shards]
            table = pd.concat([pd.DataFrame(columns=["patient"]), *filter(len, tables)])
            found = np.asarray(table.get(SEEN_BY_ENHANCER, np.zeros(len(table))), bool)
            if known and "fingerprint" in table:
                found = found | matches_any(table["fingerprint"], known)
            self._names.update(name.casefold() for name in table["patient"][found])

    def among(self, table: pd.DataFrame) -> np.ndarray:
        """Which of these rows of the set no score may include."""
        met = np.array([name.casefold() in self._names for name in table["patient"]], bool)
        return met | self._everyone | (self._all_but_test & (table["split"] != "test").to_numpy())
