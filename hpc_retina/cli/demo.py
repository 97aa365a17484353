"""`demo`: the whole suite on phantoms and one real photograph, with no data and no network."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import hpc_retina
from hpc_retina.cli.config import DemoSettings
from hpc_retina.config.base import flag
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.phantoms import oct as oct_phantoms
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.atomic import atomic_write, write_text
from hpc_retina.store.bscans import layer_mask
from hpc_retina.store.pictures import overlay, resize
from hpc_retina.store.sets import ImageSet
from hpc_retina.store.tables import write_csv
from hpc_retina.store.volumes import VolumeSet
from hpc_retina.tasks.enhancement.degradation import degrade_photograph

_PHOTOGRAPHS, _SCANS = "phantom-photographs", "phantom-scans"
_PATIENTS = 120
_SIDE = 192
_BORDER = (32, 6)
_B_SCANS, _COLUMNS = 41, 128
_FOVEA_SPREAD_UM = 400
_OVERVIEW_PX = 320
_SCANNED = (0, 1, 2, 3, 8, 12)
"""Patients chosen so that four fall in the train split, one in val and one in test."""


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
        given = [list(arguments)] if command in ("ingest", "compare") else arguments
        getattr(hpc_retina, command)(*given, **flags)
        return out / to

    say("\nFirst the built-in models, on scikit-image's photograph of a real eye.")
    run("grade", "builtin:quality", files=real, to="real-quality")
    vessels = run("segment", "builtin:vessels", files=real, to="real-vessels")
    lesions = run("segment", "builtin:lesions", files=real, to="real-lesions")
    relit = run("enhance", "builtin:enhancer", files=real, to="real-enhanced")
    data = run("ingest", photographs, real, labels=labels, size=64, to="phantoms")
    short = {"data": data, "preset": "cpu", "validations": 4}
    narrow = {"width": 16, "discriminator_width": 16, "resnet_features": False}
    gan = run(
        "train", "gan", **short, **narrow, where="quality=good", images=16_000, workers=2, to="gan"
    )
    synthetic = run("generate", gan, count=256, to="synthetic-phantoms")
    realism = run("assess", synthetic, reference=data, features=False, to="synthesis-results")
    enhancer = run(
        "train", "enhancer", **short | {"validations": 1}, images=480, size=64, to="enhancer"
    )
    degraded = run("degrade", data=data, where="quality=good", to="degraded")
    enhanced = run("enhance", enhancer, data=degraded, to="enhanced")
    assessment = run("assess", enhanced, input=degraded, reference=data, to="enhancement-results")
    table = run("compare", assessment, names="Enhancer", baseline="CLAHE", to="enhancement-table")
    say(f"\nDrawing {len(_SCANNED)} OCT phantoms into {out / _SCANS}.")
    recipe = write_scan_phantoms(out / _SCANS, _SCANNED)
    scans = run("ingest", out / _SCANS, dataset=recipe, to="phantom-volumes")
    layers = run("train", "layers", data=scans, preset="smoke", images=1600, to="layers")
    segmented = run("segment", layers, data=scans, to="segmented")
    thickness = run("assess", segmented, to="thickness-results")
    rows = _phantom_rows(data, synthetic, degraded, enhanced, segmented)
    first_row = {"A real eye,\nby the built-in\nmodels": _real_row(real, relit, vessels, lesions)}
    write_overview(out / "overview.jpg", first_row | rows)
    say(f"\nDone. Look at {out / 'overview.jpg'}, and open these reports in a browser:")
    reported = (gan, realism, assessment, table, thickness)
    say("\n".join(str(folder / "report.html") for folder in reported))
    return out


def _real_row(photograph: Path, enhanced: Path, vessels: Path, lesions: Path) -> list[np.ndarray]:
    """The photograph, its enhanced version, its vessels, and its disc and any lesions."""

    def small(path: Path) -> np.ndarray:
        with Image.open(path) as picture:
            return resize(np.asarray(picture.convert("RGB")), _OVERVIEW_PX)

    mask_name, original = f"{photograph.stem}.png", small(photograph)
    marked = np.max([small(path) for path in lesions.glob(f"*/{mask_name}")], axis=0)
    return [
        original,
        small(enhanced / photograph.name),
        small(vessels / "vessels" / mask_name),
        np.maximum(original // 2, marked),
    ]


def _phantom_rows(
    data: Path, synthetic: Path, degraded: Path, enhanced: Path, segmented: Path
) -> dict[str, list[np.ndarray]]:
    """The overview's pictures of test patients, which no model was trained on."""

    def pictures(folder: Path, **where: Sequence[str]) -> list[np.ndarray]:
        images = ImageSet(folder, {"split": ["test"], **where})
        return [images.image(at) for at in images.table.index[::2][:10]]

    volumes = VolumeSet(segmented, {"split": ["test"]})
    position, scans = volumes.table.index[0], volumes.source()
    assert scans
    lines = volumes.volume(position).boundaries
    assert lines is not None
    shown = range(_B_SCANS // 2 - 12, _B_SCANS // 2 + 13, 6)
    return {
        "Phantoms": pictures(data, quality=["good"]),
        "Degraded": pictures(degraded),
        "Enhanced": pictures(enhanced),
        "Generated\nby the GAN": pictures(synthetic),
        "OCT layers": [overlay(scans.bscan(position, n), lines[n], (256, 200)) for n in shown],
    }


def _flag_words(name: str, value: Any) -> list[Any]:
    return [flag(f"no_{name}")] if value is False else [flag(name), value]


def _typed(word: Any) -> str:
    inside = isinstance(word, Path) and word.is_relative_to(Path.cwd())
    return str(word.relative_to(Path.cwd()) if inside else word)


def write_phantoms(folder: Path, patients: int) -> Path:
    """Write phantoms as a camera's JPEG files, a third of them poor. Returns their labels' file."""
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


def write_scan_phantoms(folder: Path, patients: Sequence[int]) -> Path:
    """Write TIFF stacks of one eye each, with masks of their layers. Returns their recipe."""
    recipe = folder / "recipe.toml"
    if recipe.exists():
        return recipe
    for patient in patients:
        x, y = np.random.default_rng(patient).uniform(-1, 1, 2) * _FOVEA_SPREAD_UM
        eye = oct_phantoms.Eye(patient, "right" if patient % 2 else "left", (x, y))
        volume = oct_phantoms.phantom(eye, "volume", scans=_B_SCANS, columns=_COLUMNS)
        assert volume.bscans is not None and volume.boundaries is not None
        masks = [layer_mask(lines, volume.rows) for lines in volume.boundaries]
        for kind, pages in (("scans", list(volume.bscans)), ("masks", masks)):
            first, *rest = map(Image.fromarray, pages)
            with atomic_write(folder / kind / f"phantom{patient:03}_{eye.laterality}.tif") as file:
                first.save(file, "TIFF", save_all=True, append_images=rest)
    facts = {
        **volume.spacing._asdict(),
        "scan_order": "inferior-first",
        "boundaries": volume.boundary_names,
        "regions": list(range(1, len(volume.boundary_names))),
    }
    files = {"images": "scans/*", "masks": {"layers": "masks/{stem}"}}
    write_text(recipe, tomli_w.dumps({**files, "oct": facts}))
    return recipe


def write_overview(path: Path, rows: Mapping[str, Sequence[np.ndarray]]) -> None:
    """Write one picture from rows, each a title and some pictures of one size."""
    strips = {name: np.concatenate(pictures, axis=1) for name, pictures in rows.items()}
    heights = [strip.shape[0] / strip.shape[1] for strip in strips.values()]
    figure = Figure(figsize=(9, 7.9 * sum(heights) + 0.1), layout="constrained")
    panels = figure.subplots(len(strips), height_ratios=heights)
    for axes, (name, strip) in zip(panels, strips.items(), strict=True):
        axes.imshow(strip, interpolation="lanczos")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    with atomic_write(path) as scratch:
        figure.savefig(
            scratch, format="jpg", dpi=110, bbox_inches="tight", pil_kwargs={"quality": 90}
        )
