from typing import Annotated

from hpc_retina.settings.base import Location, Positional
from hpc_retina.settings.command import SetCommand


class EnhanceSettings(SetCommand):
    """Apply a trained enhancer to a set, at the set's own size."""

    run: Annotated[Location, Positional]
    """The folder that `train enhancer` wrote."""
    data: Location
    """The set to enhance."""
