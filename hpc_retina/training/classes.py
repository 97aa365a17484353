"""The classes of a label column, for the methods that predict one or are conditioned on one."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hpc_retina.errors import UserError, suggest
from hpc_retina.report.wording import class_counts
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.tables import class_name, labelled

MAX_CLASSES = 50
_NO_LABELS = ("id", "patient", "split", "source", "fingerprint")

Label = int | str


def classes_of(train: ImageDataset, name: str, flag: str) -> list[Label]:
    if name not in train.table:
        raise UserError(f"There is no column {name}. {suggest(name, train.table.columns)}")
    if name in _NO_LABELS:
        raise UserError(f"{name} is no label. Give {flag} a column such as quality or dr_grade.")
    column = train.table[name]
    classes = sorted(set(column[labelled(column)].tolist()))
    if len(classes) < 2:
        present = f"only {class_name(name, classes[0])}" if classes else "no value"
        raise UserError(
            f"The train images have {present} of {name}, and {flag} needs two classes or more.\n"
            "Ingest with --labels, loosen --where, or choose another column."
        )
    if pd.api.types.is_float_dtype(column) or len(classes) > MAX_CLASSES:
        raise UserError(
            f"{name} has {len(classes):,} values, and {flag} takes at most {MAX_CLASSES} classes, "
            "as codes from 0 or as words.\nGroup the values in the label table."
        )
    return classes


def of_classes(
    dataset: ImageDataset, name: str, classes: Sequence[Label]
) -> tuple[ImageDataset, np.ndarray]:
    """The rows that have one of `classes`, and each one's place among them."""
    places = pd.Index(classes).get_indexer(pd.Index(dataset.table[name]))
    return dataset.subset(places >= 0), places[places >= 0]


def describe_classes(train: ImageDataset, name: str, flag: str) -> str:
    classes, column = classes_of(train, name, flag), train.table[name]
    counts = {class_name(name, label): int((column == label).sum()) for label in classes}
    unknown = (~labelled(column)).sum()
    rest = f"; {unknown:,} without a label are not used" if unknown else ""
    return f"The train images by {name}: {class_counts(counts)}{rest}."
