"""Which images a score must leave out because the model has met them."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from hpc_retina.quality.duplicates import matches_any


def overlaps(
    table: pd.DataFrame, patients: Collection[str], fingerprints: Collection[str]
) -> np.ndarray:
    """The rows that are of one of `patients`, or are a duplicate of one of `fingerprints`."""
    met = table["patient"].str.casefold().isin({name.casefold() for name in patients})
    if "fingerprint" not in table:
        return met.to_numpy()
    return met.to_numpy() | matches_any(list(table["fingerprint"]), list(fingerprints))
