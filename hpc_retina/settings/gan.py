from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from hpc_retina.settings.method import MethodConfig


class GanConfig(MethodConfig):
    """A generative adversarial network that draws synthetic photographs."""

    images: PositiveInt = 2_560_000
    latent_size: PositiveInt = 100
    """Dimensions of the generator's input noise."""
    latent_std: PositiveFloat = 0.5
    """Standard deviation of that noise."""
    width: PositiveInt = 32
    """Channels at the finest resolution; they double at each coarser one, up to 16 times."""
    generator_rate: PositiveFloat = 1e-3
    """Learning rate of the generator's Adam."""
    discriminator_rate: PositiveFloat = 1e-3
    """Learning rate of the discriminator's SGD."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {"average_images": 10_000},
        "kaplan": {"size": 64},
        "cpu": {"size": 64, "width": 16, "images": 100_000, "average_images": 2_000},
        "smoke": {"width": 4, "images": 256, "batch_size": 8, "validations": 2},
    }
