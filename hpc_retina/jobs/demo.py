"""`demo`: the whole suite on procedural phantoms, with no data and no network."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image, ImageOps

import hpc_retina
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.fundus.degradation import degrade_photograph
from hpc_retina.fundus.phantoms import phantom
from hpc_retina.settings.base import flag
from hpc_retina.settings.demo import DemoSettings
from hpc_retina.store.atomic import atomic_write
from hpc_retina.store.tables import write_csv

_PATIENTS, _SIDE, _BORDER = 120, 192, (32, 6)
_PHOTOGRAPHS = "phantom-photographs"


def demo(**options: Any) -> Path:
    """Run the demo in the folder `out`."""
    out = DemoSettings.check(options).out
    photographs = out / _PHOTOGRAPHS
    if not photographs.exists() and any(out.glob("[!.]*")):
        raise UserError(f"{out} holds files that the demo did not make. Choose a new --out.")
    say(f"Drawing {2 * _PATIENTS} phantoms, which are not real eyes, into {photographs}.")
    labels = write_phantoms(photographs, _PATIENTS)
    real = Path(str(files("skimage.data") / "retina.jpg"))

    def run(command: str, *arguments: Any, to: str, **flags: Any) -> Path:
        flags["out"] = out / to
        words = [
            command,
            *arguments,
            *(word for item in flags.items() for word in _flag_words(*item)),
        ]
        say(f"\n$ hpc-retina {shlex.join(map(_typed, words))}")
        given = [list(arguments)] if command == "ingest" else arguments
        getattr(hpc_retina, command)(*given, **flags)
        return out / to

    data = run("ingest", photographs, real, labels=labels, size=64, to="phantoms")
    short = {"data": data, "preset": "cpu", "validations": 4}
    narrow = {"width": 16, "discriminator_width": 16}
    gan = run(
        "train", "gan", **short, **narrow, where="quality=good", images=16_000, workers=2, to="gan"
    )
    drawn = run("generate", gan, count=256, to="synthetic-phantoms")
    realism = run("assess", drawn, reference=data, features=False, to="synthesis-results")
    enhancer = run("train", "enhancer", **short, images=1600, size=64, to="enhancer")
    degraded = run("degrade", data=data, where="quality=good", to="degraded")
    enhanced = run("enhance", enhancer, data=degraded, to="enhanced")
    assessment = run("assess", enhanced, input=degraded, reference=data, to="enhancement-results")
    say("\nDone. Open these reports in a browser:")
    say("\n".join(str(folder / "report.html") for folder in (gan, realism, assessment)))
    return out


def _flag_words(name: str, value: Any) -> list[Any]:
    return [flag(f"no_{name}")] if value is False else [flag(name), value]


def _typed(word: Any) -> str:
    inside = isinstance(word, Path) and word.is_relative_to(Path.cwd())
    return str(word.relative_to(Path.cwd()) if inside else word)


def write_phantoms(folder: Path, patients: int) -> Path:
    """JPEG files as a camera frames them, a third of them poor. Returns their label table."""
    table = folder / "labels.csv"
    if table.exists():
        return table
    rows = []
    for number in range(2 * patients):
        patient, right = divmod(number, 2)
        eye = phantom(patient, _SIDE, "right" if right else "left")
        name = f"phantom{patient:03}_{'right' if right else 'left'}"
        poor = number % 3 == 0
        image = (
            degrade_photograph(eye.image, eye.fov, "cataract", name, 0)[0] if poor else eye.image
        )
        with atomic_write(folder / f"{name}.jpg") as scratch:
            ImageOps.expand(Image.fromarray(image), _BORDER).save(scratch, "JPEG", quality=92)
        rows.append((name, "reject" if poor else "good", eye.dr_grade))
    write_csv(table, pd.DataFrame(rows, columns=["image", "quality", "dr_grade"]))
    return table
