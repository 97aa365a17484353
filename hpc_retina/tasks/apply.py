"""Base classes for the commands that apply a run, or another change, to a set."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic

import numpy as np
import pandas as pd

from hpc_retina.cluster.jobs import Job, Recipe
from hpc_retina.cluster.outputs import SetJob
from hpc_retina.metrics.leakage import SeenPatients
from hpc_retina.store.lineage import inherited_facts, teachers_seen
from hpc_retina.store.runs import Run, Seen, write_seen
from hpc_retina.store.sets import PREVIEW_BYTES, ImageSet, finish_set
from hpc_retina.store.shards import ShardWriter, write_shard
from hpc_retina.training.devices import pick_device, thread_map
from hpc_retina.training.models import ModelT, model_of

_PIXELS_AT_ONCE = 2**22
"""Over all the batches that are in memory together."""


@dataclass(frozen=True)
class Batch:
    """Some photographs of a set."""

    images: np.ndarray
    """uint8 (N, S, S, 3)."""
    masks: np.ndarray
    """Their fields of view, bool (N, S, S)."""
    rows: pd.DataFrame
    """Their columns, indexed by position in the set."""


@dataclass(frozen=True)
class Outputs:
    """What a job makes of a `Batch`."""

    images: np.ndarray | Sequence[np.ndarray] | None = None
    """The changed images. None keeps the source's."""
    predictions: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Masks to add, as uint8 (N, S, S) probabilities."""
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Columns to add, with a value for each image."""


def read_batches(source: ImageSet, shard: int, batch_size: int) -> Iterator[Batch]:
    """The matching rows of one shard, in order."""
    table = source.shard_table(shard)
    for start in range(0, len(table), batch_size):
        rows = table.iloc[start : start + batch_size]
        images = np.stack([source.image(position) for position in rows.index])
        yield Batch(images, np.stack([source.mask(position) for position in rows.index]), rows)


class UsesRun(Job, Generic[ModelT]):
    """A job whose settings name a `run`."""

    options: Any
    capability: type[ModelT]
    """The base class of the models that the command can apply."""
    uses_torch = True

    @cached_property
    def run(self) -> Run:
        return Run(self.options.run)

    @cached_property
    def model(self) -> ModelT:
        """On the CPU until `model_on_device` is used: a login node's GPU is not ours to take."""
        return model_of(self.run, self.capability)

    @cached_property
    def model_on_device(self) -> ModelT:
        return self.model.to(pick_device(exact=True))

    def check(self, model: ModelT) -> None:
        """Refuse an input that `model` cannot be applied to."""


class ReadsSet(Job):
    """A job whose settings name a set of photographs as `data`."""

    options: Any

    @cached_property
    def source(self) -> ImageSet:
        return ImageSet(self.options.data, self.options.where)


class AppliesRun(ReadsSet, UsesRun[ModelT]):
    """A job that applies its run to its set."""

    @cached_property
    def seen_patients(self) -> SeenPatients:
        return SeenPatients(self.source, [self.run], self.options.other_cohort)

    def inputs(self) -> dict[str, Any]:
        self.check(self.model)
        return {"model": self.run.identity, "data": self.source.identity}


class DerivedSetJob(SetJob):
    """Writes a set with its source's rows and masks, and with new images, masks or columns."""

    changes_images: ClassVar[bool] = True
    """If so, the source's predicted masks no longer hold, and are dropped."""
    batch_pixels: ClassVar[int] = 2**18
    """About how many pixels `transform` is given at once. It always gets at least one image."""

    @property
    @abstractmethod
    def source(self) -> ImageSet:
        """The input. Implement it as a `cached_property`."""

    @abstractmethod
    def transform(self, batch: Batch) -> Outputs:
        """Several threads call this at once."""

    def prediction_names(self) -> Sequence[str]:
        """The masks that `transform` adds."""
        return ()

    def own_teachers(self) -> list[Seen]:
        """The patients seen by each model whose predictions this job adds."""
        return []

    def conclude(self) -> list[str]:
        """Write any further files from the shards, and return sentences for the set's summary."""
        return []

    def shard_count(self) -> int:
        return len(self.source.shard_counts)

    def plan(self) -> list[str]:
        return [self.source.describe()]

    def estimate(self) -> tuple[int, int]:
        return self.source.matching_bytes() + PREVIEW_BYTES, self.shard_count() + 3

    def make(self, index: int, path: Path) -> None:
        source, added = self.source, self.prediction_names()
        kept = [] if self.changes_images else [n for n in source.predictions if n not in added]
        batch_size = max(1, self.batch_pixels // source.size**2)
        batches = read_batches(source, list(source.shard_counts)[index], batch_size)
        at_once = _PIXELS_AT_ONCE // (batch_size * source.size**2)
        masks: dict[str, Any] = {"annotations": source.annotations, "predictions": [*kept, *added]}
        with (
            write_shard(path, source.size, **masks) as shard,
            closing(thread_map(lambda b: (b, self.transform(b)), batches, at_once)) as results,
        ):
            for batch, outputs in results:
                self._write(shard, batch, outputs, kept)

    def _write(self, shard: ShardWriter, batch: Batch, outputs: Outputs, kept: list[str]) -> None:
        source = self.source
        images = batch.images if outputs.images is None else outputs.images
        rows: list[dict[Any, Any]] = batch.rows.to_dict("records")
        for number, (position, row) in enumerate(zip(batch.rows.index, rows, strict=True)):
            row |= {name: values[number] for name, values in outputs.columns.items()}
            drawn = [name for name in source.annotations if row[f"has_{name}"]]
            annotations = {name: source.annotation(name, position) for name in drawn}
            predictions = {name: source.prediction(name, position) for name in kept}
            predictions |= {name: masks[number] for name, masks in outputs.predictions.items()}
            shard.add(images[number], batch.masks[number], row, annotations, predictions)

    def finish(self, recipe: Recipe) -> None:
        if teachers := [*teachers_seen(self.source.path), *self.own_teachers()]:
            write_seen(self.out, teachers)
        facts = inherited_facts(self.source, self.out)
        finish_set(self.out, self.parts(), recipe, notes=self.conclude(), **facts)


class PredictedSetJob(AppliesRun[ModelT], DerivedSetJob):
    """Adds a model's predictions to a set, as masks or columns, and keeps its images."""

    changes_images = False

    def own_teachers(self) -> list[Seen]:
        """Predictions can become labels, so whatever learns from them inherits these patients."""
        return [self.run.seen or Seen(others=True)]
