"""The settings of `tune`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from hpc_retina.config.base import Input, Location, OneOrMany, Positional, Seed
from hpc_retina.config.placement import PluginSettings, SetCommand
from hpc_retina.training.config import RuntimeConfig
from hpc_retina.tune.space import TrialCount


class TuneSettings(RuntimeConfig, PluginSettings, SetCommand):
    """Search a method's settings on validation patients, and write the best for `train`."""

    example = "enhancer-lambda --data sets/clinic --preset cpu --trials 12 --out searches/lambda"

    space: Annotated[str | Location, Positional]
    """A TOML file, or enhancer-lambda, enhancer-architecture, gan, vae, layers or smoke."""
    data: Annotated[list[Location], OneOrMany, Input, Field(min_length=1)]
    """The sets to train on."""
    trials: TrialCount | None = None
    """How many trials there are in all. Raising it extends a finished search."""
    preset: str | None = None
    """Override the space's base preset, such as with cpu."""
    images: PositiveInt | None = None
    """Override the length of a full trial."""
    size: PositiveInt | None = None
    """Override the side in pixels that trials train at."""
    batch_size: PositiveInt | None = None
    """Override the batch size."""
    seed: Seed | None = None
    """Override the seed, which fixes each trial's training and the proposals."""
    backbone: str | None = None
    """Override DINOv2's weights, for KID or a grader: a name on Hugging Face, or a folder."""
    trial_workers: PositiveInt | None = None
    """Override how many of the --workers train one trial together."""
