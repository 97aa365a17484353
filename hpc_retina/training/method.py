"""The interface between the training loop and a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpc_retina.config.method import MethodConfig
from hpc_retina.store.runs import Run
from hpc_retina.store.sets import ImageSet, ShardedSet
from hpc_retina.training.data import TrainingData, select_images
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.step import Losses, Step

_ORDER, _ITEM = 1, 2  # keep the random streams apart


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
class Sampler:
    """This worker's positions in the run's endless stream of training images.

    What it gives depends only on the seed and the position, not on restarts or the number of
    workers.
    """

    seed: int
    positions: range

    def rows(self, count: int) -> np.ndarray:
        """A row below `count` for each position: all rows, reshuffled for each pass."""
        return np.array(
            [_order(self.seed, count, at // count)[at % count] for at in self.positions]
        )

    def rngs(self) -> list[np.random.Generator]:
        """A random number generator for each position."""
        return [np.random.default_rng([_ITEM, self.seed, at]) for at in self.positions]


@lru_cache(maxsize=16)
def _order(seed: int, count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([_ORDER, seed, 0, epoch]).permutation(count)


ConfigT = TypeVar("ConfigT", bound=MethodConfig)
ModelT = TypeVar("ModelT", bound=Model)


class Method(nn.Module, ABC, Generic[ConfigT, ModelT]):
    """What the training loop trains: networks, optimisers and one step.

    A subclass builds its networks in `__init__`, as attributes. The loop has seeded torch, and
    moves them to the device afterwards. A checkpoint holds the `state_dict` and the optimisers,
    but no frozen parameters: `__init__` must give those the same values each time.
    """

    models: ClassVar[Sequence[type[Model]]]
    """Every class that `model` can have."""
    caption: ClassVar[str] = "Samples from the model."
    """What `samples` shows, for the report."""
    batch_in_one_process: bool = False
    """Set it if `batch` uses the model or a large cache, to keep it out of DataLoader workers."""

    model: ModelT
    optimizers: Mapping[str, Optimizer]
    """Set by the loop from `make_optimizers`."""
    distributed = DistributedContext(torch.device("cpu"))
    """Set by the loop."""

    def __init__(self, config: ConfigT, data: TrainingData) -> None:
        super().__init__()
        self.config, self.data = config, data

    def train(self, mode: bool = True) -> Self:
        """Set training mode, except in frozen modules, whose BatchNorm statistics must not move."""
        super().train(mode)
        for module in self.modules():
            weights = list(module.parameters())
            if weights and not any(weight.requires_grad for weight in weights):
                module.eval()
        return self

    @classmethod
    def open_set(cls, path: Path, where: Mapping[str, Sequence[str]]) -> ShardedSet:
        """Open one set of --data. By default it holds fundus photographs."""
        return ImageSet(path, where)

    @classmethod
    def select_data(cls, config: ConfigT, sets: Sequence[Any]) -> tuple[TrainingData, list[str]]:
        """The training and validation data in the opened `sets`, and sentences that count it."""
        return select_images(sets, config)

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        """For --init: prefixes of the model's tensors that must fit the new data, and so are not
        copied from `parent`."""
        return ()

    @classmethod
    def check(cls, config: ConfigT, data: TrainingData) -> list[str]:
        """Refuse data that the method cannot train on, and say how it will be used."""
        return []

    @classmethod
    def teachers(cls, config: ConfigT, data: TrainingData) -> list[Run]:
        """The runs whose predictions it learns from. Their patients then count as seen."""
        return []

    def prepare(self, distributed: DistributedContext, should_stop: Callable[[], bool]) -> bool:
        """Work that all workers do before the first step of each start, and keep in `data.cache`.

        False if it was left unfinished, because `should_stop` said so on rank 0.
        """
        return True

    @abstractmethod
    def make_optimizers(self) -> dict[str, Optimizer]:
        """The optimisers by name. `step` sets their learning rates from `Step.progress`."""

    @abstractmethod
    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        """Read one step's arrays. Runs ahead of `step`, in another thread or a forked process."""

    @abstractmethod
    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        """Train on a batch that is on the device, and return the scalar losses to log."""

    @abstractmethod
    def validate(self, model: ModelT) -> dict[str, float]:
        """Measure the EMA model on `data.val`, in eval mode and without gradients.

        Empty if no image there suits the method. Every worker calls this, and can leave part of
        the work to the others with `self.distributed.map`.
        """

    def score(self, measures: Mapping[str, float]) -> float | None:
        """The validation score that picks the best model: lower is better. None keeps the last."""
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
