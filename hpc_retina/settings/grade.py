from typing import Annotated

from hpc_retina.settings.base import Location, Positional
from hpc_retina.settings.command import SetCommand


class GradeSettings(SetCommand):
    """Classify a set with a trained grader, and score it where labels exist."""

    run: Annotated[Location, Positional]
    """The folder that `train grader` wrote."""
    data: Location
    """The set to grade."""
