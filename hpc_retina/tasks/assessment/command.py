"""`assess`: which kind of assessment a command asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpc_retina.cluster.attempts import JOB, RECIPE
from hpc_retina.cluster.jobs import Job
from hpc_retina.cluster.launch import launch
from hpc_retina.console import say
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import SET
from hpc_retina.tasks.assessment.config import AssessSettings


def assess(sets: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Assess one set or several into the folder `out`. Keywords are the command's flags."""
    checked = AssessSettings.check({"sets": sets, **options})
    known = (_holds_oct(path) for path in [*checked.sets, checked.reference] if path)
    oct = next(
        (answer for answer in known if answer is not None), not (checked.reference or checked.input)
    )
    checked.require("layers" if oct else "enhanced" if checked.input else "synthetic")
    return launch(_of_layers(checked) if oct else _of_photographs(checked))


def _holds_oct(path: Path) -> bool | None:
    """As far as the folder shows: its job may still be queued."""
    if (path / SET).is_file():
        return bool(read_versioned(path / SET)["kind"] != "images")
    if (pinned := path / JOB / RECIPE).is_file():
        recipe = read_versioned(pinned)
        return recipe["command"] == "segment" or recipe["settings"].get("modality") == "oct"
    return None


# Each imports its own, since only photographs need torch.
def _of_layers(options: AssessSettings) -> Job:
    from hpc_retina.tasks.oct_thickness.assess import LayerAssessment
    from hpc_retina.tasks.oct_thickness.foveas import read_foveas

    return LayerAssessment(
        options, read_foveas(options.fovea) if isinstance(options.fovea, Path) else []
    )


def _of_photographs(options: AssessSettings) -> Job:
    if options.input:
        from hpc_retina.tasks.enhancement.assess import EnhancementAssessment

        return EnhancementAssessment(options)
    from hpc_retina.store import pretrained
    from hpc_retina.tasks.synthesis.assess import SynthesisAssessment

    backbone = None
    try:
        backbone = pretrained.fetch(options.backbone) if options.features else None
    except pretrained.Unreachable as error:
        say(f"{error}\nGoing on without the figures that need it.")
    return SynthesisAssessment(options, backbone)
