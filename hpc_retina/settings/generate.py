from typing import Annotated

from pydantic import Field, PositiveInt

from hpc_retina.settings.base import Location, Positional, Seed
from hpc_retina.settings.command import Command


class GenerateSettings(Command):
    """Draw a synthetic set from a trained GAN or VAE."""

    run: Annotated[Location, Positional]
    """The folder that `train gan` or `train vae` wrote."""
    count: Annotated[int, Field(gt=0, le=100_000_000)]
    """How many images to draw."""
    seed: Seed = 0
    """Image i depends only on the model, this seed and i."""
    shard_size: PositiveInt = 1000
    """Images per shard."""
