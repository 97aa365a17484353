from typing import Annotated

from pydantic import Field, PositiveFloat

from hpc_retina.settings.base import Location, OneOrMany
from hpc_retina.settings.command import SetCommand


class TrainSettings(SetCommand):
    """Train a model on the train patients of one or more sets."""

    data: Annotated[list[Location], OneOrMany, Field(min_length=1)]
    """The sets to train on."""
    preset: str = "default"
    """Where the method's settings start from."""
    config: Location | None = None
    """A TOML file of settings, applied after the preset and before the flags."""
    checkpoint_minutes: PositiveFloat = 5
    """The most training that a crash without warning can lose."""
