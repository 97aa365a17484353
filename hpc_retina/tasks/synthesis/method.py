"""What generative methods share: their batches, their validation and their near-copy screen."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from PIL import Image

from hpc_retina.config.method import FundusConfig
from hpc_retina.errors import UserError
from hpc_retina.metrics.distributions import kernel_distance
from hpc_retina.nn.dinov2 import features, published
from hpc_retina.nn.filters import find_disc
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.pictures import write_grid
from hpc_retina.store.runs import SAMPLES, SCREEN
from hpc_retina.tasks.synthesis.config import SynthesisConfig
from hpc_retina.tasks.synthesis.handcrafted_features import (
    energy_distance,
    handcrafted_features,
    variety,
)
from hpc_retina.tasks.synthesis.memorisation import Screen
from hpc_retina.tasks.synthesis.model import GenerativeModel
from hpc_retina.tasks.synthesis.networks import LAYOUTS, Layout, RetinaDecoder
from hpc_retina.training.classes import classes_of, describe_classes, of_classes
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import to_unit
from hpc_retina.training.method import Method, Model, Sampler

SAMPLE_COUNT = 32
COLLAPSED_VARIETY = 0.5
_KID_COUNT = 256
_MIN_TO_CHOOSE = 30
"""With fewer validation images than this, the last model is kept and not the best."""
_GREY = 128

FundusConfigT = TypeVar("FundusConfigT", bound=FundusConfig)
SynthesisConfigT = TypeVar("SynthesisConfigT", bound=SynthesisConfig)


def read_grid(path: Path, columns: int = 8) -> np.ndarray:
    """The square pictures of a grid that `write_grid` saved, without their borders."""
    sheet = np.array(Image.open(path))
    side = sheet.shape[1] // columns
    tiles = sheet.reshape(-1, side, columns, side, 3).swapaxes(1, 2)
    return tiles.reshape(-1, side, side, 3)[:, 1:-1, 1:-1]


def _parents_screen(data: TrainingData) -> Path | None:
    file = data.parent.path / SCREEN if data.parent else None
    return file if file and file.exists() else None


def condition_notes(data: TrainingData, column: str | None) -> list[str]:
    """Check the column of --condition, and count its classes."""
    if column == "laterality":
        raise UserError(
            "Synthetic images are mirrored at random, so --condition cannot be laterality."
        )
    return [describe_classes(data.train, column, "--condition")] if column else []


class Examples:
    """A dataset's images with their classes. If `aligned`, each optic disc is on the left."""

    def __init__(
        self, dataset: ImageDataset, column: str | None, classes: list[Any], aligned: bool
    ) -> None:
        self.dataset, self.labels = dataset, np.zeros(len(dataset), np.int64)
        if column:
            self.dataset, self.labels = of_classes(dataset, column, classes)
        self._aligned = aligned
        self._discs: dict[int, tuple[float, float]] = {}

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        images, masks = self.dataset.images(rows), self.dataset.masks(rows)
        discs = np.zeros((len(rows), 2), np.float32)
        for at, row in enumerate(rows.tolist() if self._aligned else ()):
            if row not in self._discs:
                self._discs[row] = find_disc(images[at], masks[at])
            down, across = self._discs[row]
            discs[at] = down, -abs(across)
            if across > 0:
                images[at], masks[at] = images[at, ..., ::-1], masks[at, ..., ::-1]
        return {"images": images, "masks": masks, "discs": discs, "labels": self.labels[rows]}


class SynthesisMethod(Method[FundusConfigT, GenerativeModel]):
    """A method whose model generates photographs.

    It reads the batches, validates samples against real photographs, and builds the near-copy
    screen. A subclass supplies `model`, the optimisers and the step.
    """

    caption = "Synthetic images, from the same noise each time. Near-copies are greyed out."
    generated_samples: ClassVar[int] = SAMPLE_COUNT
    """How many of the pictures that `samples` gives, from the first, are generated from noise."""
    validation_count: ClassVar[int] = 512
    """How many samples are compared with as many validation images."""
    aligns_eyes: ClassVar[bool] = False
    """Whether batches are mirrored so that every optic disc is on the left."""

    def __init__(
        self, config: FundusConfigT, data: TrainingData, column: str | None = None
    ) -> None:
        """`column` holds the classes of a conditional model."""
        super().__init__(config, data)
        classes = classes_of(data.train, column, "--condition") if column else []
        self.examples = Examples(data.train, column, classes, self.aligns_eyes)
        self.val = Examples(data.val, column, classes, self.aligns_eyes)
        self._real_features: np.ndarray | None = None
        self.area = (data.size / 64) ** 2
        """Terms that sum over pixels grow by this, and so must the weights set against them."""
        counts = np.bincount(self.examples.labels).tolist() if column else []
        self.class_spec: dict[str, Any] = {
            "condition": column,
            "classes": classes,
            "counts": counts,
        }

    @classmethod
    def check(cls, config: FundusConfigT, data: TrainingData) -> list[str]:
        if data.parent and not _parents_screen(data):
            return [
                "The --init run came without its patient_data, so copies of its patients cannot be "
                "found, in the report or by `generate`, which will need --no-screen."
            ]
        return []

    def has_classes_of(self, parent: Model) -> bool:
        return all(parent.spec[key] == self.model.spec[key] for key in ("condition", "classes"))

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        return self.examples.read(sampler.rows(len(self.examples.dataset)))

    @cached_property
    def _real_handcrafted_features(self) -> np.ndarray:
        val = self.val.dataset
        batches = val.spread(self.validation_count, SAMPLE_COUNT)
        return np.concatenate([handcrafted_features(val.pictures(b)) for b in batches])

    def validate(self, model: GenerativeModel) -> dict[str, float]:
        if len(self.val.dataset) < 2:
            return {}
        real = self._real_handcrafted_features
        starts = range(0, len(real), SAMPLE_COUNT)

        def describe(start: int) -> np.ndarray:
            return handcrafted_features(model.sample(range(start, start + SAMPLE_COUNT)))

        fake = np.concatenate(self.distributed.map(describe, starts))
        measures = {"distance": energy_distance(fake, real), "variety": variety(fake, real)}
        return measures | ({"kid": self._kid(model)} if "backbone" in self.data.pretrained else {})

    def _kid(self, model: GenerativeModel) -> float:
        # Loaded each time: as an attribute it would be in every checkpoint, and hold the GPU.
        network, val = published(self.data.pretrained["backbone"], model.device), self.val.dataset
        batches = val.spread(_KID_COUNT, SAMPLE_COUNT)
        if self._real_features is None:
            pictures = (one for b in batches for one in val.pictures(b))
            self._real_features = features(network, pictures).numpy()
        numbers = (range(n * SAMPLE_COUNT, (n + 1) * SAMPLE_COUNT) for n in range(len(batches)))
        fake = features(network, (one for batch in numbers for one in model.sample(batch)))
        return kernel_distance(fake.numpy(), self._real_features)

    def score(self, measures: Mapping[str, float]) -> float | None:
        choosing = len(self.val.dataset) >= _MIN_TO_CHOOSE
        return measures.get("kid", measures["distance"]) if choosing else None

    @classmethod
    def warnings(cls, measures: Mapping[str, float]) -> list[str]:
        if not measures.get("variety", 1) < COLLAPSED_VARIETY:
            return []
        return [
            f"Mode collapse, or too short a training: the samples differ from one another only "
            f"{measures['variety']:.0%} as much as real photographs do."
        ]

    @classmethod
    def conclude(cls, run: Path, data: TrainingData) -> list[str]:
        """Build the near-copy screen. A fine-tuned model can copy its parent's patients too."""
        inherited = _parents_screen(data)
        screen = Screen.of(data.train, data.val, Screen.load(inherited) if inherited else None, run)
        complete = bool(inherited or not data.parent)
        if complete:
            screen.save(run / SCREEN)
        hidden = sum(cls._hide_copies(grid, screen) for grid in (run / SAMPLES).glob("[0-9]*.png"))
        note = f"{hidden:,} samples were near-copies of training images, and are greyed out."
        return [*([screen.describe()] if complete else []), *([note] if hidden else [])]

    @classmethod
    def _hide_copies(cls, grid: Path, screen: Screen) -> int:
        """Grey out the samples of a saved grid that fail the screen. Returns how many."""
        tiles = read_grid(grid)
        samples = tiles[: cls.generated_samples]
        copies = screen.closest(samples)[0] > screen.threshold
        if copies.any():
            samples[copies] = _GREY
            write_grid(grid, tiles)
        return int(copies.sum())

    def samples(self, model: GenerativeModel) -> np.ndarray:
        return model.sample(range(SAMPLE_COUNT))


class DecoderMethod(SynthesisMethod[SynthesisConfigT]):
    """What our GAN and our VAE share: both train a `RetinaDecoder`."""

    models = (RetinaDecoder,)
    aligns_eyes = True
    model: RetinaDecoder

    def __init__(self, config: SynthesisConfigT, data: TrainingData, batch_norm: bool) -> None:
        super().__init__(config, data, config.condition)
        shape = data.size, config.latent_size, config.width, config.depth
        self.model = RetinaDecoder(*shape, batch_norm, **self.class_spec)
        if data.shapes_only:
            return
        rows = np.linspace(0, len(self.examples.dataset) - 1, LAYOUTS).round().astype(int)
        batch = {name: torch.from_numpy(array) for name, array in self.examples.read(rows).items()}
        self.model.adapt(to_unit(batch["images"]), Layout.of(batch))

    @classmethod
    def check(cls, config: SynthesisConfigT, data: TrainingData) -> list[str]:
        return [*super().check(config, data), *condition_notes(data, config.condition)]

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        layouts = ("known_fields", "known_discs")
        return layouts if self.has_classes_of(parent) else (*layouts, "embedding.")
