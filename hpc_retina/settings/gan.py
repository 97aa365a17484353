from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hpc_retina.settings.synthesis import SynthesisConfig


class GanConfig(SynthesisConfig):
    """A generative adversarial network that draws synthetic photographs."""

    images: PositiveInt = 4_000_000
    average_images: NonNegativeFloat = 20_000

    discriminator_width: PositiveInt = 64
    """The discriminator's channels at its finest level."""
    discriminator_depth: NonNegativeInt = 1
    """Its residual blocks at each level."""
    loss: Literal["relativistic", "logistic", "hinge"] = "relativistic"
    """The adversarial loss."""
    penalty_weight: NonNegativeFloat = 1
    """Gamma, the weight of the R1 and R2 penalties, at 64 px. It is scaled by the area."""
    penalty_interval: PositiveInt = 8
    """The penalty is applied every this many steps, at as many times its weight."""
    augment: Annotated[float, Field(ge=0, le=2)] = 1
    """Strength of the differentiable augmentation of all that the discriminator sees."""
    generator_rate: PositiveFloat = 2e-4
    """The generator's highest learning rate."""
    discriminator_rate: PositiveFloat = 2e-4
    """The discriminator's highest learning rate."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Adam's first beta, for both."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 2_560_000,
            "average_images": 0,
            "latent_size": 100,
            "width": 32,
            "generator_rate": 1e-3,
            "discriminator_rate": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 180_000,
            "batch_size": 16,
            "average_images": 3_000,
            "validations": 10,
            "width": 32,
            "depth": 0,
            "discriminator_width": 24,
            "discriminator_depth": 0,
            "generator_rate": 8e-4,
            "discriminator_rate": 8e-4,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "average_images": 0,
            "validations": 2,
            "width": 4,
            "depth": 0,
            "discriminator_width": 4,
            "discriminator_depth": 0,
        },
    }
