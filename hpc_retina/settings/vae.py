from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from hpc_retina.settings.method import MethodConfig


class VaeConfig(MethodConfig):
    """A variational autoencoder that draws synthetic photographs."""

    images: PositiveInt = 7_000_000
    batch_size: PositiveInt = 100
    latent_size: PositiveInt = 2
    """Dimensions of the latent code."""
    width: PositiveInt = 512
    """Units in the hidden layer of the encoder and of the decoder."""
    rate: PositiveFloat = 1e-3
    """Learning rate of RMSprop."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {"size": 64, "latent_size": 32, "average_images": 10_000},
        "kaplan": {"size": 64},
        "cpu": {"size": 64, "latent_size": 32, "images": 300_000, "average_images": 5_000},
        "smoke": {"width": 16, "images": 256, "batch_size": 8, "validations": 2},
    }
