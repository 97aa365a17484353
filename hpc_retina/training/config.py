"""The settings of `train` that do not belong to a method."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from hpc_retina.builtin import RunLocation
from hpc_retina.config.base import Added, Input, Location, OneOrMany, Settings
from hpc_retina.config.placement import PluginSettings, SetCommand


class RuntimeConfig(Settings):
    """How training is computed. These settings may change when a command is repeated."""

    checkpoint_minutes: PositiveFloat = 5
    """Minutes between checkpoints: the most training that a sudden crash can lose."""
    micro_batch: PositiveInt | None = None
    """To save memory, pass at most this many images at a time and accumulate their gradients."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Mixed precision for the networks. `auto` is bfloat16 where the GPU or CPU has it."""
    loader_workers: Annotated[NonNegativeInt | None, Added(before=None)] = None
    """DataLoader processes for each worker (default: its spare cores beside a GPU, and else 0)."""
    compile: bool | None = None
    """Use torch.compile (default: on a recent GPU, for 5,000 steps or more, if it is faster)."""


class TrainSettings(RuntimeConfig, PluginSettings, SetCommand):
    """Train a model on the train patients of one or more sets."""

    example = "gan --data sets/clinic --preset cpu --out runs/gan"

    data: Annotated[list[Location], OneOrMany, Input, Field(min_length=1)]
    """The sets to train on."""
    preset: str | None = None
    """The preset that the method's settings start from (default: `default`, or with --init the
    settings of that run)."""
    config: Location | None = None
    """A TOML file of settings, applied after the preset and before the flags."""
    init: Annotated[RunLocation | None, Input] = None
    """Fine-tune: start from the weights of this earlier run. Scores leave out its patients too."""
