"""`assess`: which kind of assessment a command asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.console import say
from hpc_retina.jobs.assess_enhancement import EnhancementAssessment
from hpc_retina.jobs.assess_synthesis import SynthesisAssessment
from hpc_retina.settings.assess import AssessSettings
from hpc_retina.store import pretrained


def assess(sets: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Assess one set or several into the folder `out`. Keywords are the command's flags."""
    checked = AssessSettings.check({"sets": sets, **options})
    if checked.input:
        return launch(EnhancementAssessment(checked))
    backbone = None
    try:
        backbone = pretrained.fetch(checked.backbone) if checked.features else None
    except pretrained.Unreachable as error:
        say(f"{error}\nGoing on without the figures that need it.")
    return launch(SynthesisAssessment(checked, backbone))
