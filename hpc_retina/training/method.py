"""What the one training loop asks of a method, and what it hands over in return."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.tasks.oct_layers.data import ScanDataset
from hpc_retina.training.config import MethodConfig
from hpc_retina.training.step import Losses, Step

_ORDER, _ITEM = 1, 2  # keep the random streams apart

DatasetT = TypeVar("DatasetT", ImageDataset, ScanDataset)


class Model(nn.Module):
    """The part of a method that is saved as `model.safetensors`.

    It is rebuilt as `cls(**spec)`, found by `architecture`. Stored models depend on both, so a
    changed network gets a new name, or a new argument whose default is the old behaviour.
    """

    architecture: ClassVar[str]

    def __init__(self, **spec: Any) -> None:
        super().__init__()
        self.spec = spec

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


@dataclass(frozen=True)
class TrainingData(Generic[DatasetT]):
    """Photographs in a `ImageDataset`, or labelled B-scans in a `ScanDataset`."""

    train: DatasetT
    val: DatasetT
    """May be empty. It shares no patient or photograph with `train`."""
    pretrained: Path | None = None
    """The folder of the weights that the settings ask for."""

    @property
    def size(self) -> int:
        return self.train.size


@dataclass(frozen=True)
class Sampler:
    """This worker's places in the run's endless stream of training images.

    Whatever comes from it depends on the seed and the place alone, not on the number of workers
    or on restarts.
    """

    seed: int
    positions: range

    def rows(self, count: int) -> np.ndarray:
        """A row below `count` for each position: all rows, reshuffled for each pass."""
        return np.array(
            [_order(self.seed, count, at // count)[at % count] for at in self.positions]
        )

    def rngs(self) -> list[np.random.Generator]:
        """A generator for each position."""
        return [np.random.default_rng([_ITEM, self.seed, at]) for at in self.positions]


@lru_cache(maxsize=16)
def _order(seed: int, count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([_ORDER, seed, 0, epoch]).permutation(count)


ConfigT = TypeVar("ConfigT", bound=MethodConfig)
ModelT = TypeVar("ModelT", bound=Model)


class Method(nn.Module, ABC, Generic[ConfigT, ModelT]):
    """Networks and a step. Its `state_dict` and its optimisers are all that a restart keeps.

    A subclass builds its networks in `__init__`, as attributes; the loop has seeded torch and
    moves them to the device afterwards. Parameters that need no gradient must come out the same
    each time: checkpoints leave them out.
    """

    models: ClassVar[Sequence[type[Model]]]
    """Every class that `model` can have."""
    caption: ClassVar[str]
    """What `samples` shows, for the report."""

    model: ModelT
    optimizers: Mapping[str, Optimizer]
    """Set by the loop from `make_optimizers`."""

    def __init__(self, config: ConfigT, data: TrainingData) -> None:
        super().__init__()
        self.config, self.data = config, data

    @classmethod
    def check(cls, config: ConfigT, data: TrainingData) -> list[str]:
        """Refuse data that the method cannot train on, and say how it will be used."""
        return []

    @abstractmethod
    def make_optimizers(self) -> dict[str, Optimizer]:
        """A schedule sets their rates in `step`, from `Step.progress`."""

    @abstractmethod
    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        """Read one step's arrays. Runs ahead of `step`, in another thread."""

    @abstractmethod
    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        """Train on a batch that is on the device, and return the scalar losses to log."""

    @abstractmethod
    def validate(self, model: ModelT) -> dict[str, float]:
        """Measure the averaged model on `data.val`, in eval mode and without gradients.

        Empty if no image there suits the method.
        """

    def score(self, measures: Mapping[str, float]) -> float | None:
        """The model with the lowest score is kept; with None, the last one."""
        return None

    @classmethod
    def warnings(cls, measures: Mapping[str, float]) -> list[str]:
        """What a user must hear about these validation measures."""
        return []

    @classmethod
    def conclude(cls, run: Path, data: TrainingData) -> list[str]:
        """Add the method's own files to a trained run, and say what they are."""
        return []

    @abstractmethod
    def samples(self, model: ModelT) -> np.ndarray:
        """uint8 (N, H, W, 3) pictures for a person to judge, eight to a row."""
