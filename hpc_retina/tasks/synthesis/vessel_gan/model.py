"""The model that `train vessel-gan` saves: a `Designer` and a `Painter`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hpc_retina.tasks.synthesis.model import GenerativeModel, Samples, image_rngs
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import LESIONS, Eye
from hpc_retina.tasks.synthesis.vessel_gan.designer import Designer
from hpc_retina.tasks.synthesis.vessel_gan.drawing import Window, draw
from hpc_retina.tasks.synthesis.vessel_gan.given_masks import read_masks
from hpc_retina.tasks.synthesis.vessel_gan.painter import (
    STRIDE,
    Painter,
    sampling_noise,
    smooth_planes,
    with_background,
)
from hpc_retina.training.devices import to_pictures

_PAINTED_PIXELS = {"cpu": 2**16, "cuda": 2**21}


class VesselGanModel(GenerativeModel):
    """Generates photographs together with the masks that they were painted from."""

    architecture = "vessel-gan"
    least_batch = 64

    def __init__(
        self,
        size: int,
        width: int,
        depth: int,
        latent_size: int,
        background_width: int,
        growth_width: int,
        **classes: Any,
    ) -> None:
        shapes: dict[str, Any] = {"width": width, "depth": depth, "latent_size": latent_size}
        shapes |= {"background_width": background_width, "growth_width": growth_width}
        super().__init__(size, 0, **(classes | shapes))
        self.designer = Designer(len(self.classes), latent_size, background_width, growth_width)
        self.painter = Painter(width, depth)
        self.has_lesions = self.condition == "dr_grade"
        self.mask_names = ("vessels", "optic_disc", *(LESIONS if self.has_lesions else ()))

    @torch.no_grad()
    def generate(
        self, numbers: Sequence[int], seed: int, labels: Sequence[int], attempt: int = 0
    ) -> Samples:
        rngs = image_rngs(numbers, seed, attempt)
        mirrored = [rng.random() < 0.5 for rng in rngs]
        eyes = self.designer.exact_copy().design(labels, rngs, self._grades(labels))
        return self.paint(eyes, labels, mirrored, rngs)

    @torch.no_grad()
    def generate_from_masks(
        self, numbers: Sequence[int], seed: int, labels: Sequence[int], masks: Mapping[str, Any]
    ) -> Samples:
        """The masks are traced and drawn again, so those returned differ a little from them."""
        given, rngs = read_masks(masks, len(numbers)), image_rngs(numbers, seed, 0)
        eyes = self.designer.exact_copy().complete(labels, rngs, self._grades(labels), given)
        return self.paint(eyes, labels, [eye.mirrored for eye in given], rngs)

    def _grades(self, labels: Sequence[int]) -> list[int]:
        return [int(self.classes[label]) if self.has_lesions else 0 for label in labels]

    @torch.no_grad()
    def paint(
        self,
        eyes: Sequence[Eye],
        labels: Sequence[int],
        mirrored: Sequence[bool],
        rngs: Sequence[np.random.Generator],
    ) -> Samples:
        """Photographs of `eyes`. One that is `mirrored` is a right eye."""
        size, like = self.size, next(self.painter.parameters())
        window = Window(size, 0, 0, STRIDE * math.ceil(size / STRIDE))
        pictures = np.empty((len(eyes), size, size, 3), np.uint8)
        masks = {name: np.empty(pictures.shape[:3], bool) for name in ("field", *self.mask_names)}
        count = max(1, _PAINTED_PIXELS[self.device.type] // size**2)
        for rows in (slice(start, start + count) for start in range(0, len(eyes), count)):
            drawings = [draw(eye, window) for eye in eyes[rows]]
            noises = [sampling_noise(rng, window.side, self.has_lesions) for rng in rngs[rows]]
            arrays = [
                (*drawing[:3], eye.maps, eye.traits, noise)
                for drawing, eye, noise in zip(drawings, eyes[rows], noises, strict=True)
            ]
            sharp, landmarks, enlarging, maps, traits, noise = (
                torch.from_numpy(np.stack(part)).to(like) for part in zip(*arrays, strict=True)
            )
            background, smooth = smooth_planes(maps, enlarging, landmarks)
            detail = self.painter(sharp, smooth, self.designer.traits.scaled(traits), noise)
            pictures[rows] = to_pictures(with_background(detail, background) * sharp[:, :1])[
                :, :size, :size
            ]
            for name, planes in masks.items():
                planes[rows] = [drawing.masks[name][:size, :size] for drawing in drawings]
        for planes in (pictures, *masks.values()):
            planes[list(mirrored)] = planes[list(mirrored), :, ::-1]
        sides = ["right" if is_mirrored else "left" for is_mirrored in mirrored]
        return Samples(pictures, masks.pop("field"), self.classes_of(labels), masks, sides)
