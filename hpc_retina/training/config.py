"""The settings that every method shares with the training loop."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hpc_retina.config.base import Location, OneOrMany, Seed, Settings
from hpc_retina.config.placement import SetCommand


class MethodConfig(Settings):
    """A subclass's defaults are its `default` preset, and its docstring is its help."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    """What each preset changes in the defaults."""

    images: PositiveInt
    """Length of training in images seen. Raising it continues a finished run."""
    batch_size: PositiveInt = 32
    """Images per step, over all workers together."""
    seed: Seed = 0
    """Fixes the initial weights, the order of the images and all noise."""
    average_images: NonNegativeFloat = 0
    """Half-life, in images, of the weight average that becomes the model; 0 for no average."""
    validations: PositiveInt = 20
    """How many times a run is validated and its samples are drawn."""

    def pretrained(self) -> str | None:
        """The name or folder of the pretrained weights that the method needs, if any."""
        return None


class FundusConfig(MethodConfig):
    """A method that trains on photographs."""

    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    """Side in pixels that the model trains at; without it, the side of the set's images."""


class RuntimeConfig(Settings):
    """How training is computed. Like where it runs, this may change between repeats."""

    checkpoint_minutes: PositiveFloat = 5
    """The most training that a crash without warning can lose."""
    micro_batch: PositiveInt | None = None
    """To save memory, pass at most this many images at a time and accumulate their gradients."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the networks' arithmetic. `auto` is bfloat16 on a GPU that has it, and else float32."""
    compile: bool | None = None
    """Use torch.compile (default: on such a GPU, for 5,000 steps or more, if it is quicker)."""


class TrainSettings(RuntimeConfig, SetCommand):
    """Train a model on the train patients of one or more sets."""

    data: Annotated[list[Location], OneOrMany, Field(min_length=1)]
    """The sets to train on."""
    preset: str = "default"
    """Where the method's settings start from."""
    config: Location | None = None
    """A TOML file of settings, applied after the preset and before the flags."""
