from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from hpc_retina.settings.base import Location, Positional, Seed
from hpc_retina.settings.command import Command


def _parse_mix(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        terms = [term.strip().lower() for word in value for term in str(word).split(",")]
        if terms == ["equal"]:
            return "equal"
        pairs = [term.partition("=") for term in terms]
        if len({name for name, _, _ in pairs}) < len(pairs):
            raise ValueError("a class is given twice")
        return {name.strip(): weight if equals else 1 for name, equals, weight in pairs}
    return {str(k).lower(): v for k, v in value.items()} if isinstance(value, dict) else value


class GenerateSettings(Command):
    """Draw a synthetic set from a trained GAN or VAE."""

    run: Annotated[Location, Positional]
    """The folder that `train gan` or `train vae` wrote."""
    count: Annotated[int, Field(gt=0, le=100_000_000)]
    """How many images to draw."""
    seed: Seed = 0
    """Image i depends only on the model, this seed and i."""
    mix: Annotated[dict[str, NonNegativeFloat] | Literal["equal"], BeforeValidator(_parse_mix)] = {}  # noqa: RUF012
    """For a conditional model: equal, or CLASS=WEIGHT..., such as 0=2 4=1 (default: as trained)."""
    screen: bool = True
    """Redraw near-copies of training images. Without it, a set may show patients."""
    shard_size: PositiveInt = 1000
    """Images per shard."""
