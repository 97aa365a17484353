"""The base class of the models that generate photographs from noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, overload

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from hpc_retina.config.base import Seed, Settings
from hpc_retina.errors import UserError, suggest
from hpc_retina.nn.filters import lit_area
from hpc_retina.store.tables import class_name
from hpc_retina.training.classes import Label
from hpc_retina.training.devices import to_pictures
from hpc_retina.training.method import Model

_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**20}
_LARGEST_BATCH = 256


@dataclass
class Samples:
    """N synthetic images, and what is known to be true of them."""

    pictures: np.ndarray
    """uint8 (N, S, S, 3)."""
    fields: np.ndarray
    """The fields of view, bool (N, S, S)."""
    classes: list[Label] = field(default_factory=list)
    """Empty unless the model is conditional."""
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    """The bool (N, S, S) masks that the images were painted from, by name."""
    laterality: list[str] = field(default_factory=list)
    """`left` or `right`. Empty if the model does not know."""

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        return cls(
            np.concatenate([part.pictures for part in parts]),
            np.concatenate([part.fields for part in parts]),
            [label for part in parts for label in part.classes],
            {name: np.concatenate([part.masks[name] for part in parts]) for name in parts[0].masks},
            [side for part in parts for side in part.laterality],
        )

    def replace(self, rows: Sequence[int], others: "Samples") -> None:
        """Put `others`, which are of the same classes, in the place of `rows`."""
        self.pictures[rows], self.fields[rows] = others.pictures, others.fields
        for name, masks in others.masks.items():
            self.masks[name][rows] = masks
        for row, side in zip(rows, others.laterality, strict=False):
            self.laterality[row] = side


class GenerativeModel(Model):
    """A model that `generate` can use. A subclass implements `forward`.

    A conditional model has a `condition`, which is a label column, with its `classes` and their
    `counts` in the training set.
    """

    mask_names: Sequence[str] = ()
    """The masks that its samples come with."""
    least_batch: ClassVar[int] = 1
    """The fewest images that it generates efficiently at a time."""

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
    ) -> Samples:
        """Images that each depend only on (seed, number, attempt) and an index into `classes`."""
        draws = [rng.standard_normal(self.noise_size) for rng in image_rngs(numbers, seed, attempt)]
        noise = torch.from_numpy(np.array(draws, np.float32)).to(next(self.parameters()))
        pictures = to_pictures(self(noise, torch.as_tensor(labels, device=self.device)))
        return Samples(pictures, self.fields(noise, pictures), self.classes_of(labels))

    def generate_from_masks(
        self, numbers: Sequence[int], seed: int, labels: Sequence[int], masks: Mapping[str, Any]
    ) -> Samples:
        """As `generate`, but of eyes that have these masks."""
        raise UserError("This model cannot paint masks. One from `train vessel-gan` can.")

    def batch_size(self) -> int:
        """How many images it generates best at a time."""
        fitting = _BATCH_PIXELS[self.device.type] // self.size**2
        return min(max(self.least_batch, fitting), _LARGEST_BATCH)

    def classes_of(self, labels: Sequence[int]) -> list[Label]:
        return [self.classes[label] for label in labels] if self.condition else []

    def label_of(self, name: Label) -> int:
        """The index into `classes` of a class that is given by its value or its name."""
        if not self.condition:
            raise UserError(
                "This model was trained without classes.\n"
                "Train with --condition, such as --condition dr_grade."
            )
        names = {class_name(self.condition, c).lower(): at for at, c in enumerate(self.classes)}
        places = {str(label).lower(): at for at, label in enumerate(self.classes)} | names
        if (key := str(name).lower()) not in places:
            raise UserError(f"The model learnt no {self.condition} {name}. {suggest(key, names)}")
        return places[key]

    @overload
    def sample(
        self,
        numbers: Sequence[int],
        seed: int = 0,
        *,
        classes: Label | Sequence[Label] | None = None,
        masks: Mapping[str, np.ndarray] | None = None,
        with_labels: Literal[False] = False,
    ) -> np.ndarray: ...

    @overload
    def sample(
        self,
        numbers: Sequence[int],
        seed: int = 0,
        *,
        classes: Label | Sequence[Label] | None = None,
        masks: Mapping[str, np.ndarray] | None = None,
        with_labels: Literal[True],
    ) -> Samples: ...

    def sample(
        self,
        numbers: Sequence[int],
        seed: int = 0,
        *,
        classes: Label | Sequence[Label] | None = None,
        masks: Mapping[str, np.ndarray] | None = None,
        with_labels: bool = False,
    ) -> np.ndarray | Samples:
        """The images `numbers`, such as range(8), as uint8 (N, size, size, 3), unscreened.

        `classes` is one class for all or one for each; by default they have their training shares.
        `masks` are bool (N, S, S) `vessels` and `optic_disc` for a `vessel-gan` to paint.
        `with_labels` returns `Samples`, which also holds each image's class, masks and side.
        """
        request = _Request.check({"numbers": numbers, "seed": seed}, "sample")
        numbers, seed = request.numbers, request.seed
        labels = self._labels(numbers, classes)
        if masks is not None:
            samples = self.generate_from_masks(numbers, seed, labels, masks)
        else:
            size = self.batch_size()
            batches = (slice(start, start + size) for start in range(0, len(numbers), size))
            samples = Samples.joined([self.generate(numbers[b], seed, labels[b]) for b in batches])
        return samples if with_labels else samples.pictures

    def _labels(self, numbers: Sequence[int], classes: Label | Sequence[Label] | None) -> list[int]:
        if classes is None:
            cycle = class_cycle(dict(enumerate(self.counts or [1])))
            return [cycle[number % len(cycle)] for number in numbers]
        labels = [self.label_of(name) for name in np.ravel(classes).tolist()]
        if len(labels) not in (1, len(numbers)):
            raise UserError(f"Give one class, or one for each of the {len(numbers)} images.")
        return labels * (len(numbers) // len(labels))


class _Request(Settings):
    """The arguments of `sample` that are numbers."""

    numbers: Annotated[list[NonNegativeInt], Field(min_length=1)]
    seed: Seed


def image_rngs(numbers: Sequence[int], seed: int, attempt: int) -> list[np.random.Generator]:
    """Each image's own random number generator."""
    streams = (np.random.SeedSequence(seed, spawn_key=[number, attempt]) for number in numbers)
    return list(map(np.random.default_rng, streams))


def class_cycle(weights: Mapping[int, float], longest: int = 1000) -> list[int]:
    """A sequence of classes to repeat, evenly interleaved. Small whole weights are exact."""
    total = sum(weights.values())
    if total > longest or any(weight % 1 for weight in weights.values()):
        weights = {c: w and max(1, round(w * longest / total)) for c, w in weights.items()}
    slots = (((n + 0.5) / w, c) for c, w in weights.items() for n in range(int(w)))
    return [label for _, label in sorted(slots)]
