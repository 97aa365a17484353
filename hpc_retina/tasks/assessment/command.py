"""`assess`: choose the assessment that the sets call for, and start it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpc_retina.cluster.launch import launch
from hpc_retina.config.base import flag
from hpc_retina.errors import UserError
from hpc_retina.registry import ASSESSMENTS, AssessmentSpec, resolve
from hpc_retina.store.formats import read_versioned
from hpc_retina.store.manifests import SET, read_recipe
from hpc_retina.tasks.assessment.config import AssessSettings


def assess(sets: str | Path | Sequence[str | Path], **options: Any) -> Path:
    """Assess one set or several into the folder `out`. Keywords are the command's flags."""
    checked = AssessSettings.check({"sets": sets, **options})
    specs: list[AssessmentSpec] = [resolve(name) for name in ASSESSMENTS]
    holds = _holds(checked)
    chosen = next((spec for spec in specs if spec.applies(checked, holds)), None)
    if chosen is None:
        raise UserError(
            "Give --reference for a synthetic set, or --input for an enhanced one.\n"
            "To measure vessels or lesions, run `segment` on the set first."
        )
    if len(checked.sets) > 1 and not chosen.several_sets:
        raise UserError(f"{checked.sets[0]} is {chosen.subject}. Assess one such set at a time.")
    for name in sorted(checked.model_fields_set - chosen.flags.model_fields.keys()):
        if owners := [spec.subject for spec in specs if name in spec.flags.model_fields]:
            raise UserError(
                f"{flag(name)} is for {' or '.join(owners)}, and this is {chosen.subject}."
            )
    return launch(resolve(chosen.job_name)(checked))


def _holds(options: AssessSettings) -> str:
    """What the sets hold, as far as their folders show: their jobs may still be queued."""
    for path in filter(None, [*options.sets, options.reference]):
        if (path / SET).is_file():
            manifest = read_versioned(path / SET, "set")
            if manifest["kind"] != "images":
                return "oct"
            return "segmented photographs" if manifest["predictions"] else "photographs"
        if recipe := read_recipe(path):
            modality = recipe["settings"].get("modality")
            if recipe["command"] == "segment":
                return "segmented photographs" if modality == "fundus" else "oct"
            return "oct" if modality == "oct" else "photographs"
    return "photographs" if options.reference or options.input else "oct"
