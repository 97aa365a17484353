from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from hpc_retina.settings.synthesis import SynthesisConfig


class VaeConfig(SynthesisConfig):
    """A variational autoencoder that draws synthetic photographs."""

    images: PositiveInt = 2_000_000
    average_images: NonNegativeFloat = 10_000

    kl_weight: PositiveFloat = 4
    """Beta at 64 px; it is scaled by the area. More keeps codes nearer the prior, and blurs."""
    rate: PositiveFloat = 4e-4
    """The highest learning rate."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "default": {},
        "kaplan": {
            "architecture": "kaplan",
            "size": 64,
            "images": 7_000_000,
            "batch_size": 100,
            "average_images": 0,
            "latent_size": 2,
            "width": 512,
            "kl_weight": 1,
            "rate": 1e-3,
        },
        "cpu": {
            "size": 64,
            "images": 50_000,
            "average_images": 2_000,
            "validations": 5,
            "width": 24,
            "depth": 0,
            "rate": 1.5e-3,
        },
        "smoke": {
            "images": 256,
            "batch_size": 8,
            "average_images": 0,
            "validations": 2,
            "width": 4,
            "depth": 0,
        },
    }
