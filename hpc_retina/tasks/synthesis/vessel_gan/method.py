"""Training `vessel-gan`. Each step teaches the designer an eye, and the painter a patch of it."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from hpc_retina.builtin import display_name
from hpc_retina.errors import UserError
from hpc_retina.nn import filters
from hpc_retina.nn.resnet import CHANNELS, ResnetFeatures
from hpc_retina.nn.schedules import cosine, plateau, set_learning_rate
from hpc_retina.store.runs import Run
from hpc_retina.tasks.segmentation.model import Segmenter
from hpc_retina.tasks.synthesis.method import Examples, SynthesisMethod, condition_notes
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    TracedEye,
    disc_centre,
    fovea,
    spot_places,
)
from hpc_retina.tasks.synthesis.vessel_gan.config import MIN_SIZE, VesselGanConfig
from hpc_retina.tasks.synthesis.vessel_gan.designer import design_lesson
from hpc_retina.tasks.synthesis.vessel_gan.drawing import Window, draw
from hpc_retina.tasks.synthesis.vessel_gan.model import VesselGanModel
from hpc_retina.tasks.synthesis.vessel_gan.painter import (
    NOISE_PLANES,
    STRIDE,
    PatchDiscriminator,
    detail_of,
    smooth_planes,
)
from hpc_retina.tasks.synthesis.vessel_gan.traced_eyes import (
    MaskSource,
    TracedEyes,
    spread_over_classes,
    vessel_mask_of,
)
from hpc_retina.training.classes import classes_of
from hpc_retina.training.data import TrainingData
from hpc_retina.training.devices import frozen
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.method import Model, Sampler
from hpc_retina.training.models import model_of
from hpc_retina.training.step import Losses, Step

_COARSE = 0.012
_ON_DISC, _ON_FOVEA, _ON_LESION = 0.25, 0.05, 0.4
"""The shares of the patches that are centred there. The last is of the eyes that have lesions."""


class VesselGan(SynthesisMethod[VesselGanConfig]):
    """The designer learns by maximum likelihood, and the painter against a patch discriminator."""

    models = (VesselGanModel,)
    validation_count = 96
    model: VesselGanModel

    def __init__(self, config: VesselGanConfig, data: TrainingData) -> None:
        super().__init__(config, data, config.condition)
        shapes = config.model_dump(
            include={"width", "depth", "latent_size", "background_width", "growth_width"}
        )
        self.model = VesselGanModel(data.size, **shapes, **self.class_spec)
        self.resnet = ResnetFeatures(data.pretrained["resnet"]) if config.resnet_features else None
        self.discriminator = PatchDiscriminator(
            config.discriminator_width, CHANNELS if self.resnet else ()
        )
        self.eyes = TracedEyes(*_mask_source(config, data), data.cache)
        self.patch_size = min(config.patch_size, data.size // STRIDE * STRIDE)

    @classmethod
    def check(cls, config: VesselGanConfig, data: TrainingData) -> list[str]:
        if data.size < MIN_SIZE:
            raise UserError(
                f"vessel-gan needs images of {MIN_SIZE} px or more, and is made for 256 or 512.\n"
                "Ingest with --size 256, or train `gan` instead."
            )
        notes = [*super().check(config, data), *condition_notes(data, config.condition)]
        vessel_mask_of(model_of(Run(data.pretrained["segmenter"]), Segmenter))
        if teachers := " and ".join(display_name(run.path) for run in cls.teachers(config, data)):
            notes.append(f"Masks that the set lacks come from {teachers}.")
        return notes

    @classmethod
    def teachers(cls, config: VesselGanConfig, data: TrainingData) -> list[Run]:
        source, rows = _mask_source(config, data)
        return source.segmenters(rows)

    def not_inherited(self, parent: Model) -> tuple[str, ...]:
        return () if self.has_classes_of(parent) else ("designer.embedding.",)

    def prepare(self, distributed: DistributedContext, should_stop: Callable[[], bool]) -> bool:
        return self.eyes.prepare(distributed, should_stop)

    def score(self, measures: Mapping[str, float]) -> float | None:
        """`distance` is too coarse to rank these models, so without KID the last one is kept."""
        return super().score(measures) if "kid" in measures else None

    def make_optimizers(self) -> dict[str, Optimizer]:
        adam = partial(torch.optim.Adam, betas=(0.3, 0.99), fused=True)
        return {
            "designer": torch.optim.AdamW(
                self.model.designer.parameters(), betas=(0.9, 0.99), weight_decay=0.02, fused=True
            ),
            "generator": adam(self.model.painter.parameters()),
            "discriminator": adam(self.discriminator.parameters()),
        }

    def batch(self, sampler: Sampler) -> dict[str, np.ndarray]:
        rows = self.eyes.usable[sampler.rows(len(self.eyes.usable))]
        dataset, items = self.examples.dataset, []
        photographs = zip(dataset.images(rows), dataset.masks(rows), strict=True)
        for row, (image, field), rng in zip(
            rows.tolist(), photographs, sampler.rngs(), strict=True
        ):
            eye = self.eyes[row]
            window, across = self._choose_window(eye, rng), -1 if eye.mirrored else 1
            drawing = draw(eye.as_photographed(), window, window.crop(field[0, :, ::across]))
            patch = {
                "images": window.crop(image[..., ::across]),
                "sharp": drawing.sharp,
                "landmarks": drawing.landmarks,
                "enlarging": drawing.enlarging,
            }
            items.append(patch | design_lesson(eye, rng, self.config.tips))
        arrays = {name: np.stack([item[name] for item in items]) for name in items[0]}
        return arrays | {"labels": self.examples.labels[rows]}

    def _choose_window(self, eye: TracedEye, rng: np.random.Generator) -> Window:
        """A patch anywhere in the field, but most often on what is small and hard to paint."""
        size, side, choice = self.data.size, self.patch_size, rng.random()
        if choice < _ON_DISC:
            centre = disc_centre(eye.traits)
        elif choice < _ON_DISC + _ON_FOVEA:
            centre = fovea(eye.traits)
        elif len(eye.spots) and choice > 1 - _ON_LESION:
            centre = rng.choice(spot_places(eye.traits, eye.spots))
        else:
            centre = 0.46 * np.sqrt(rng.random()) * np.exp(2j * np.pi * rng.random())
        corner = (np.array([centre.imag, centre.real]) + 0.5) * size - side * rng.uniform(
            0.25, 0.75, 2
        )
        top, left = corner.clip(0, size - side).astype(int).tolist()
        return Window(size, top, left, side)

    def step(self, batch: Mapping[str, Tensor], step: Step) -> Losses:
        # The painter learns on the VAE's backgrounds, and so learns to add what they lack.
        losses, maps = self._step_designer(batch, step)
        return losses | self._step_painter(batch, maps, step)

    def _step_designer(self, batch: Mapping[str, Tensor], step: Step) -> tuple[Losses, Tensor]:
        """The losses, and the VAE's reconstruction of each eye's maps."""
        maps = torch.empty_like(batch["maps"])
        config, noise = self.config, step.normal(self.config.latent_size)
        set_learning_rate(self.optimizers["designer"], config.lr * cosine(step.progress))

        def loss(rows: slice) -> tuple[Tensor, Losses]:
            lesson = {name: batch[name][rows] for name in batch}
            losses, maps[rows] = self.model.designer(lesson, noise[rows])
            weights = {"background_loss": 1 / config.kl_weight}
            return torch.stack(
                [weights.get(name, 1) * losses[name] for name in losses]
            ).sum(), losses

        return step.update(self.optimizers["designer"], loss), maps

    def _step_painter(self, batch: Mapping[str, Tensor], maps: Tensor, step: Step) -> Losses:
        config, decay = self.config, plateau(step.progress)
        set_learning_rate(self.optimizers["generator"], config.generator_lr * decay)
        set_learning_rate(self.optimizers["discriminator"], config.discriminator_lr * decay)
        noise = step.normal(NOISE_PLANES, self.patch_size // 2, self.patch_size // 2)
        code, field = self.model.designer.traits.scaled(batch["traits"]), batch["sharp"][:, :1]
        background, smooth = smooth_planes(maps, batch["enlarging"], batch["landmarks"])

        def given(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            return batch["sharp"][rows], smooth[rows], code[rows]

        def with_features(detail: Tensor) -> list[Tensor]:
            return [detail, *(self.resnet(detail) if self.resnet else ())]

        @step.once
        def real(rows: slice) -> list[Tensor]:
            detail = detail_of(batch["images"][rows], background[rows])
            return with_features(detail * field[rows])

        @step.once
        def fake(rows: slice) -> list[Tensor]:
            return with_features(self.model.painter(*given(rows), noise[rows]) * field[rows])

        def scores(views: list[Tensor], rows: slice) -> tuple[Tensor, ...]:
            return self.discriminator.forward(views[0], *given(rows), *views[1:])

        def discriminator_loss(rows: slice) -> tuple[Tensor, Losses]:
            of_real = scores(real(rows), rows)
            of_fake = scores([view.detach() for view in fake(rows)], rows)
            hinges = [F.relu(1 - head).mean() for head in of_real]
            hinges += [F.relu(1 + head).mean() for head in of_fake]
            loss = torch.stack(hinges).sum() / len(of_real)
            return loss, {"discriminator_loss": loss}

        def generator_loss(rows: slice) -> tuple[Tensor, Losses]:
            wanted, painted = real(rows), fake(rows)
            with frozen(self.discriminator):
                # A hinge here too, or the painter could gain without end by painting ever louder.
                hinges = [F.relu(1 - head).mean() for head in scores(painted, rows)]
            adversarial = torch.stack(hinges).mean()
            error = painted[0] - wanted[0]
            # Most of the coarse error is shading that the painter cannot know, and should invent.
            coarse = filters.smooth(error, _COARSE * self.data.size)
            l1 = (error - 0.8 * coarse).abs().mean()
            losses = {"generator_loss": adversarial, "l1_loss": l1}
            loss = adversarial + config.l1_weight * losses["l1_loss"]
            if self.resnet:
                losses["texture_loss"] = _texture_distance(painted[1:], wanted[1:])
                loss = loss + config.texture_weight * losses["texture_loss"]
            return loss, losses

        losses = step.update(self.optimizers["discriminator"], discriminator_loss)
        return losses | step.update(self.optimizers["generator"], generator_loss)


def _texture_distance(painted: list[Tensor], real: list[Tensor]) -> Tensor:
    """How far each feature's mean strength, in each quarter of a patch, is from the real one's."""
    pairs = zip(painted, real, strict=True)
    return torch.stack([F.adaptive_avg_pool2d(a - b, 2).abs().mean() for a, b in pairs]).sum()


def _mask_source(config: VesselGanConfig, data: TrainingData) -> tuple[MaskSource, np.ndarray]:
    """Where the masks come from, and the rows of its dataset that are traced."""
    classes = classes_of(data.train, config.condition, "--condition") if config.condition else []
    examples = Examples(data.train, config.condition, classes, aligned=False)
    source = MaskSource(
        examples.dataset, data.pretrained["segmenter"], config.condition == "dr_grade"
    )
    return source, spread_over_classes(examples.labels, config.eyes)
