"""An assessment of synthetic sets, as `compare` reads it."""

from dataclasses import replace
from pathlib import Path

from hpc_retina.config.meanings import meaning_of
from hpc_retina.report.wording import title
from hpc_retina.store.origins import Origin, input_origin
from hpc_retina.tasks.comparison.results import Manifest, Measure, Result
from hpc_retina.tasks.synthesis.comparison import FLOOR
from hpc_retina.tasks.synthesis.meanings import ASSESSMENT

_MAIN = {"kid": -1, "frechet_distance": -1, "precision": 1, "recall": 1, "coverage": 1}
_NOTE = (
    "These figures describe whole sets, so they have no intervals by patient. The row Real "
    "measures real images against other real ones."
)


def read_synthesis(folder: Path, manifest: Manifest) -> list[Result]:
    """A result for each assessed set, with real against real as the control."""
    recipe = manifest["recipe"]
    figures = {
        name: {key: one["value"] for key, one in estimates.items() if one["value"] is not None}
        for name, estimates in manifest["figures"].items()
    }
    conditions = {
        "their --reference": recipe["inputs"]["reference"],
        "the size of their images": manifest["size"],
        "their --backbone": recipe["inputs"]["backbone"],
        # The Fréchet distance falls as the sample grows.
        "how many images each round compares": manifest["sample_size"],
        "which real images they could use": (
            manifest["images"][FLOOR],
            recipe["settings"]["where"],
        ),
        "how they find vessels": manifest.get("vessels", {}).get("method"),
    }
    real = Result(
        folder,
        "an assessment of synthetic sets",
        Origin(FLOOR),
        {name: _measure(name) for name in figures[FLOOR]},
        figures=figures.pop(FLOOR),
        conditions=conditions,
        name=title(FLOOR),
        notes=[_NOTE],
    )
    origins = [input_origin(recipe, identity) for identity in recipe["inputs"]["sets"]]
    return [
        replace(real, name=name, origin=origin, figures=figures[name], controls=[real])
        for name, origin in zip(figures, origins, strict=True)
    ]


def _measure(name: str) -> Measure:
    by_ending = {"distance": -1, "similarity": 1}
    sign = _MAIN.get(name) or by_ending.get(name.rpartition("_")[2], 0)
    digits = 1 if name == "frechet_distance" else 3
    return Measure(title(name), sign, digits, name in _MAIN, meaning_of(ASSESSMENT, name))
