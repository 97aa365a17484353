from typing import Literal

from hpc_retina.settings.base import Location, Seed
from hpc_retina.settings.command import SetCommand


class DegradeSettings(SetCommand):
    """Spoil a set's photographs by a seeded model of poor light, blur and artefacts."""

    data: Location
    """The set to degrade."""
    kind: Literal["standard", "cataract", "blink"] = "standard"
    """`standard` is the published model. No enhancer is trained on the other two."""
    seed: Seed = 0
    """An image's degradation depends only on its id and this seed."""
