"""A method from outside the package: flow matching (Lipman et al. 2023) with straight paths.

A U-Net learns the velocity that carries noise to a photograph. Sampling follows it in Euler steps.
Give this file as --plugin to `train flow`, `tune` and `generate`.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina import api

TIME_FEATURES = 32


class FlowConfig(api.FundusConfig):
    """A flow-matching model that generates synthetic photographs."""

    images: PositiveInt = 2_000_000
    ema_halflife: float = 20_000
    width: PositiveInt = 64
    """Channels at the U-Net's finest level."""
    levels: PositiveInt = 4
    """Levels of the U-Net. Each halves the side and doubles the channels."""
    sampling_steps: PositiveInt = 32
    """Euler steps from noise to an image."""
    lr: PositiveFloat = 5e-4
    """The peak learning rate."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "cpu": {"size": 32, "images": 40_000, "ema_halflife": 1000, "width": 16, "lr": 2e-3},
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "ema_halflife": 0,
            "validations": 2,
            "width": 4,
            "levels": 2,
            "sampling_steps": 4,
        },
    }


class Block(nn.Module):
    """A residual block whose features are shifted according to the time."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(TIME_FEATURES, outputs)
        self.norm = nn.GroupNorm(1, outputs)
        self.conv = nn.Conv2d(outputs, outputs, 3, padding=1)

    def forward(self, features: Tensor, time: Tensor) -> Tensor:
        features = self.project(features)
        shifted = self.norm(features) + self.time(time)[..., None, None]
        return features + self.conv(F.silu(shifted))


class FlowModel(api.GenerativeModel):
    """What is saved. `generate` takes any `GenerativeModel`: it maps noise to images."""

    architecture = "flow-unet"

    def __init__(self, size: int, width: int, levels: int, steps: int, **classes: Any) -> None:
        # The keywords are stored, and given to this constructor when the model is loaded.
        super().__init__(size, 3 * size**2, width=width, levels=levels, steps=steps, **classes)
        widths = [width * 2**level for level in range(levels)]
        self.down = nn.ModuleList(Block(*pair) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(Block(wide + fine, fine) for wide, fine in pairwise(widths[::-1]))
        self.head = nn.Conv2d(width, 3, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    @api.mixed_precision
    def velocity(self, images: Tensor, time: Tensor) -> Tensor:
        """The velocity at (N, 3, S, S) `images`. The (N,) `time` is 0 at noise and 1 at data."""
        angles = time[:, None] * torch.logspace(0, 2, TIME_FEATURES // 2).to(time)
        time = torch.cat([angles.sin(), angles.cos()], dim=1)
        skips = [self.down[0](images, time)]
        for block in self.down[1:]:
            skips.append(block(F.avg_pool2d(skips[-1], 2), time))
        features = skips.pop()
        for block, skip in zip(self.up, reversed(skips), strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], 1), time)
        return self.head(features)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        images, steps = noise.view(-1, 3, self.size, self.size), self.spec["steps"]
        for step in range(steps):
            time = images.new_full([len(images)], step / steps)
            images = images + self.velocity(images, time) / steps
        return (images + 1) / 2


class FlowMatching(api.SynthesisMethod[FlowConfig]):
    """How it is trained. The base class reads batches, validates and builds the copy screen."""

    models = (FlowModel,)
    model: FlowModel

    def __init__(self, config: FlowConfig, data: api.TrainingData) -> None:
        super().__init__(config, data)
        self.model = FlowModel(data.size, config.width, config.levels, config.sampling_steps)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"flow": torch.optim.AdamW(self.model.parameters())}

    def step(self, batch: Mapping[str, Tensor], step: api.Step) -> api.Losses:
        optimizer = self.optimizers["flow"]
        api.set_learning_rate(optimizer, self.config.lr * api.cosine(step.progress))
        images = 2 * api.to_unit(batch["images"]) - 1
        # Noise from `step` makes the result independent of restarts and of the number of workers.
        noise, time = step.normal(*images.shape[1:]), step.uniform()
        between = torch.lerp(noise, images, time.view(-1, 1, 1, 1))

        def flow_loss(rows: slice) -> tuple[Tensor, api.Losses]:
            velocity = self.model.velocity(between[rows], time[rows])
            loss = F.mse_loss(velocity, images[rows] - noise[rows])
            return loss, {"loss": loss}

        return step.update(optimizer, flow_loss)


FLOW = api.MethodSpec(
    "flow",
    FlowConfig,
    FlowMatching,
    {"distance": api.SYNTHESIS_OBJECTIVES["distance"]},
    meanings={
        **api.SYNTHESIS_MEANINGS,
        "loss": api.Meaning("The error of the predicted velocity.", "It should level off."),
    },
)
