"""The base class of the models that generate photographs from noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpc_retina.nn.filters import lit_area
from hpc_retina.training.classes import Label
from hpc_retina.training.devices import to_pictures
from hpc_retina.training.method import Model


class GenerativeModel(Model):
    """A model that `generate` can use. A subclass implements `forward`.

    A conditional model has a `condition`, which is a label column, with its `classes` and their
    `counts` in the training set.
    """

    def __init__(
        self,
        size: int,
        noise_size: int,
        condition: str | None = None,
        classes: Sequence[Label] = (),
        counts: Sequence[int] = (),
        **spec: Any,
    ) -> None:
        super().__init__(size=size, condition=condition, classes=classes, counts=counts, **spec)
        self.size, self.noise_size = size, noise_size
        self.condition, self.classes, self.counts = condition, list(classes), list(counts)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        """Standard normal (N, noise_size), and (N,) indices into `classes`, to images in [0, 1]."""
        raise NotImplementedError

    def fields(self, noise: Tensor, pictures: np.ndarray) -> np.ndarray:
        """The bool (N, size, size) fields of view of the `pictures` that `noise` gave."""
        return lit_area(pictures)

    @torch.no_grad()
    def generate(
        self, numbers: Sequence[int], seed: int, labels: Sequence[int], attempt: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """uint8 (N, size, size, 3) pictures and their fields, each from (seed, number, attempt)."""
        streams = (np.random.SeedSequence(seed, spawn_key=[n, attempt]) for n in numbers)
        draws = [np.random.default_rng(s).standard_normal(self.noise_size) for s in streams]
        noise = torch.from_numpy(np.array(draws, np.float32)).to(next(self.parameters()))
        pictures = to_pictures(self(noise, torch.as_tensor(labels, device=self.device)))
        return pictures, self.fields(noise, pictures)

    def sample(self, numbers: Sequence[int], seed: int = 0) -> np.ndarray:
        """Images `numbers`, with classes in their training shares. They are not screened."""
        cycle = class_cycle(dict(enumerate(self.counts or [1])))
        return self.generate(numbers, seed, [cycle[n % len(cycle)] for n in numbers])[0]


def class_cycle(weights: Mapping[int, float], longest: int = 1000) -> list[int]:
    """A sequence of classes to repeat, evenly interleaved. Small whole weights are exact."""
    total = sum(weights.values())
    if total > longest or any(weight % 1 for weight in weights.values()):
        weights = {c: w and max(1, round(w * longest / total)) for c, w in weights.items()}
    slots = (((n + 0.5) / w, c) for c, w in weights.items() for n in range(int(w)))
    return [label for _, label in sorted(slots)]
