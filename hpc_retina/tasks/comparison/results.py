"""What `compare` needs to know of a folder. Each task has a reader that gives it `Result`s."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hpc_retina.cluster.outputs import TABLE, read_rows
from hpc_retina.config.meanings import Meaning
from hpc_retina.errors import UserError
from hpc_retina.metrics.bootstrap import Statistics
from hpc_retina.registry import RESULT_READERS, resolve
from hpc_retina.report.wording import title
from hpc_retina.store.manifests import find_manifest
from hpc_retina.store.origins import Origin, origin_of

SCORED = "scored.npz"
"""The file in which a result keeps its scored rows, if its CSV table does not hold them."""

SHARED_MODEL_HINT = "For a model that came without its patients, give --other-cohort."
"""The least obvious reason for a result without scores."""

Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class Measure:
    """How one figure is shown."""

    title: str
    sign: int = 0
    """1 where more is better, -1 where less is, and 0 where neither is."""
    digits: int = 3
    is_main: bool = False
    """Whether it is a column of the table by default."""
    meaning: Meaning | None = None


@dataclass(frozen=True)
class Scores:
    """Some measures that share their images, in a form that allows any subset to be scored."""

    rows: pd.DataFrame
    """A row for each image, with its `id` and `patient` and whatever `statistics` reads."""
    statistics: Callable[[pd.DataFrame], Statistics]
    """Given some rows, which may be pooled from several folds, it gives their measures."""
    truth: Sequence[str] = ()
    """The columns, such as a label, on which two results must agree for an image."""


@dataclass(frozen=True)
class Result:
    """The figures of one model or method, from one folder."""

    folder: Path
    kind: str
    """In words, such as "a grading". Only results of one kind are compared."""
    origin: Origin
    measures: Mapping[str, Measure]
    scores: Mapping[str, Scores] = field(default_factory=dict)
    """The measures that are computed from single images, in named groups."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """The measures that exist only for a whole set, and so cannot be paired."""
    conditions: Mapping[str, Any] = field(default_factory=dict)
    """What must be equal in all results that state it, by words that follow "differ in"."""
    validated_on: Any = None
    """For a run, its validation images. Only rows that share them get a difference."""
    name: str = ""
    """For a control, or for one of several results in a folder."""
    controls: Sequence["Result"] = ()
    """Yardsticks that were measured alongside, such as the unchanged input."""
    notes: Sequence[str] = ()
    """What a reader of the table must know."""
    caveats: Sequence[str] = ()
    """What they must know of this result alone, in words that follow its row's name."""
    noun: str = "images"


def read_results(folder: Path) -> list[Result]:
    """The results in a finished folder."""
    if not (found := find_manifest(folder)):
        if not folder.exists():
            raise UserError(f"{folder} does not exist. Check the path.")
        raise UserError(
            f"{folder} holds no finished result or run.\nGive the --out folder of `assess`, "
            "`grade` or `train`, and repeat that command if it stopped."
        )
    manifest = found[1]
    command = manifest["recipe"]["command"]
    if reader := RESULT_READERS.get(manifest.get("kind", "")) or RESULT_READERS.get(command):
        return list(resolve(reader)(folder, manifest))
    if "means" in manifest:
        return [_read_means(folder, manifest)]
    raise UserError(
        f"{folder} was made by `{command}`, and holds no scores.\n"
        "Give the --out folder of `assess`, `grade` or `train`."
    )


def _read_means(folder: Path, manifest: Manifest) -> Result:
    """For a result without a reader. Its `means` give the sign of some columns of its table."""
    signs, rows = manifest["means"], read_table(folder / TABLE)
    return Result(
        folder,
        f"a result of the kind {manifest['kind']}",
        origin_of(manifest["recipe"]),
        {name: Measure(title(name), sign) for name, sign in signs.items()},
        {name: Scores(rows.dropna(subset=name), partial(means, [name])) for name in signs},
    )


def means(columns: Sequence[str], rows: pd.DataFrame) -> Statistics:
    """The mean of each column over the images."""
    values = rows[list(columns)].to_numpy(float)

    def statistics(weights: np.ndarray) -> dict[str, float]:
        averages = weights @ values / (weights.sum() or math.nan)
        return dict(zip(columns, averages.tolist(), strict=True))

    return statistics


def read_table(path: Path) -> pd.DataFrame:
    """A result's CSV table. Ids such as `007` and `NA` stay as they are."""
    _require(path)
    return pd.read_csv(path, converters={"id": str, "patient": str})


def read_scored(folder: Path, manifest: Manifest) -> pd.DataFrame:
    """The rows of a result's `SCORED` file."""
    if "origins" not in manifest["recipe"]:
        raise UserError(
            f"{folder} is from an earlier release, which did not keep each image's score.\n"
            f"Repeat its `{manifest['recipe']['command']}` command with a new --out."
        )
    _require(folder / SCORED)
    return read_rows(folder / SCORED)


def _require(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is missing. Repeat the command that made its folder.")
