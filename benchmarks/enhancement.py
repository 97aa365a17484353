"""The enhancement figures of docs/figures.md:  enhancement.py SETS STAGE... --runs RUN...

SETS holds `eyeq` and `odir` at 256 px, `idrid` and `drive` at 512 px, and the graders
`eyeq-quality` and `dr-grader`, from figures.sh. Most figures are those of `assess --input`. They
are computed here in one process, without the baselines and the report, which is much quicker.
"""

import argparse
import io
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from hpc_retina import enhance, load_model
from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Ranking
from hpc_retina.metrics.fidelity import psnr, ssim
from hpc_retina.metrics.segmentation import as_mask, dice
from hpc_retina.nn.filters import shrink_field
from hpc_retina.report.wording import interval
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.enhancement.baselines import clahe
from hpc_retina.tasks.enhancement.degradation import KINDS, degrade_photograph
from hpc_retina.tasks.enhancement.inference import as_batch, enhance_photograph
from hpc_retina.tasks.enhancement.measures import GOOD, REJECT, Photograph
from hpc_retina.tasks.enhancement.preservation import Lesions
from hpc_retina.tasks.enhancement.reflections import SIDE, find_reflections
from hpc_retina.tasks.enhancement.spots import (
    MIN_SPOT_AREA,
    new_spots,
    redder_places,
    spot_area,
)
from hpc_retina.tasks.grading.networks import Grader
from hpc_retina.training.devices import pick_device, to_pictures

Change = Callable[[np.ndarray, np.ndarray], np.ndarray]
LESIONS = ("microaneurysms", "haemorrhages", "hard_exudates", "soft_exudates")


@dataclass(frozen=True)
class Eyes:
    """Some photographs of a set, in one version."""

    source: ImageSet
    images: list[np.ndarray]
    fields: list[np.ndarray]

    @staticmethod
    def read(path: Path, **where: str) -> "Eyes":
        source = ImageSet(path, {name: values.split(",") for name, values in where.items()})
        positions = source.table.index
        return Eyes(source, list(map(source.image, positions)), list(map(source.mask, positions)))

    def changed(self, change: Change) -> "Eyes":
        return replace(self, images=list(map(change, self.images, self.fields)))

    def degraded(self, kind: str, **scales: float) -> "Eyes":
        """As by `degrade`, with the parameters that are named in `scales` multiplied."""
        images = []
        for (image, mask), image_id in zip(self.tensors(), self.source.table["id"], strict=True):
            drawn = KINDS[kind].seeded([image_id], 0)
            parameters = {name: value * scales.get(name, 1) for name, value in drawn.items()}
            images.append(to_pictures(KINDS[kind](image, mask, parameters))[0])
        return replace(self, images=images)

    def graded(self, grader: Grader) -> np.ndarray:
        """The probability of each class."""
        rows = zip(self.images, self.fields, strict=True)
        return np.concatenate([grader.probabilities([image], [fov]) for image, fov in rows])

    def tensors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(map(as_batch, self.images, self.fields))

    def score(self, measure: Callable[..., torch.Tensor], other: "Eyes") -> np.ndarray:
        pairs = zip(self.tensors(), other.tensors(), strict=True)
        return np.array([measure(ours, theirs, mask).item() for (ours, mask), (theirs, _) in pairs])

    def show(self, label: str, values: np.ndarray | Callable[[np.ndarray], float]) -> None:
        """Print a mean over the images, or a statistic of their weights, with its interval."""

        def statistics(weights: np.ndarray) -> dict[str, float]:
            return {"": values(weights) if callable(values) else np.average(values, 0, weights)}

        estimate = by_patient(self.source.table["patient"], statistics)[""]
        print(f"{label}, {len(self.images)} images: {interval(estimate)}", flush=True)


def fidelity(sets: Path, enhancers: Mapping[str, Change]) -> None:
    clean = Eyes.read(sets / "eyeq", split="test", quality="good")
    for name, change in enhancers.items():
        clean.show(f"{name}, good, dB", clean.changed(change).score(psnr, clean).clip(max=60))
    for kind in KINDS:
        degraded = clean.degraded(kind)
        before = {measure: degraded.score(measure, clean) for measure in (psnr, ssim)}
        print(f"{kind}: PSNR {before[psnr].mean():.1f}, SSIM {before[ssim].mean():.3f}")
        for name, change in enhancers.items():
            enhanced = degraded.changed(change)
            for measure, scores in before.items():
                gain = enhanced.score(measure, clean) - scores
                clean.show(f"{name}, {kind}, gain in {measure.__name__}", gain)


def spots(sets: Path, enhancers: Mapping[str, Change]) -> None:
    clean = Eyes.read(sets / "odir", split="test", dr_grade="0")

    def has_spot(colour: str) -> Callable[..., torch.Tensor]:
        return lambda ours, theirs, mask: spot_area(new_spots(ours, [theirs], mask)[colour])

    def is_redder(eyes: Eyes) -> np.ndarray:
        return eyes.score(lambda *both: spot_area(redder_places(*both)), clean) >= MIN_SPOT_AREA

    for veil in (1, 0.3):
        dim = clean.degraded("dim", veil=veil)
        unflagged = ~is_redder(dim)
        clean.show(f"veil x{veil}, input, redder than clean", ~unflagged)
        for name, change in enhancers.items():
            enhanced, label = dim.changed(change), f"veil x{veil}, {name}"
            clean.show(f"{label}, gain in dB", enhanced.score(psnr, clean) - dim.score(psnr, clean))
            redder = is_redder(enhanced)
            clean.show(f"{label}, redder than clean", redder)
            print(
                f"{label}, where the input is not: {redder[unflagged].sum()} of {unflagged.sum()}"
            )
            for colour in ("red", "bright"):
                areas = enhanced.score(has_spot(colour), clean)
                clean.show(f"{label}, new {colour} spot", areas >= MIN_SPOT_AREA)


def new_lesions(sets: Path, enhancers: Mapping[str, Change], count: int = 16) -> None:
    """What `builtin:lesions` finds in dimmed healthy eyes, and in neither clean nor dim version."""
    clean, segmenter = (
        Eyes.read(sets / "odir", split="test", dr_grade="0"),
        load_model("builtin:lesions"),
    )
    counts = defaultdict(list)
    for image, fov, image_id in islice(
        zip(clean.images, clean.fields, clean.source.table["id"], strict=True), count
    ):
        dim = degrade_photograph(image, fov, "dim", image_id, 0)[0]
        for name, change in enhancers.items():
            versions = {"reference": image, "input": dim, "enhanced": change(dim, fov)}
            row = Photograph(versions, fov, None, {}).measure_with(segmenter)
            counts[name].append([row[f"new_{kind}_count_enhanced"] for kind in LESIONS])
    for name, rows in counts.items():
        print(
            f"{name}, new {', '.join(LESIONS)} in each of {count}:",
            np.mean(rows, axis=0),
            flush=True,
        )


def lesions(sets: Path, enhancers: Mapping[str, Change]) -> None:
    clean = Eyes.read(sets / "idrid", has_optic_disc="true")
    drawn = []
    for position, fov in zip(clean.source.table.index, clean.fields, strict=True):
        masks = [clean.source.annotation(kind, position) for kind in LESIONS]
        drawn.append([Lesions(mask, fov & ~np.any(masks, axis=0)) for mask in masks])

    def contrast(eyes: Eyes) -> np.ndarray:
        pairs = zip(drawn, eyes.images, strict=True)
        return np.array([[kind.contrast(image) for kind in kinds] for kinds, image in pairs])

    for label, before in (("clean", clean), ("degraded", clean.degraded("standard"))):
        base = contrast(before)
        for name, change in enhancers.items():
            after = contrast(before.changed(change)) * np.sign(base)
            kept = np.nansum(after, axis=0) / np.nansum(np.abs(base), axis=0)
            print(
                f"{name}, {label}, contrast kept:",
                dict(zip(LESIONS, kept.round(2).tolist(), strict=True)),
            )


def reflections(sets: Path, enhancers: Mapping[str, Change]) -> None:
    """How often reflections are found where none was added, and on lesions where some were."""
    for name in ("odir", "eyeq"):
        eyes = Eyes.read(sets / name, split="test")
        count = sum(find_reflections(*eye) is not None for eye in eyes.tensors())
        print(f"{name}: reflections in {count} of {len(eyes.images)}")
    diseased = Eyes.read(sets / "idrid", has_optic_disc="true")
    for label, eyes in (("clean", diseased), ("degraded", diseased.degraded("standard"))):
        on_lesion = []
        for position, eye in zip(eyes.source.table.index, eyes.tensors(), strict=True):
            drawn = np.any([eyes.source.annotation(kind, position) for kind in LESIONS[2:]], axis=0)
            if found := find_reflections(*shrink_field(*eye, SIDE)):
                centres = ((found.discs[:, :2] + 0.5) * len(drawn) / SIDE).long().tolist()
                on_lesion += [drawn[y, x] for x, y in centres]
        print(f"idrid, {label}: {len(on_lesion)} removed, {sum(on_lesion)} of them on exudates")


def vessels(sets: Path, enhancers: Mapping[str, Change]) -> None:
    clean, segmenter = Eyes.read(sets / "drive", split="test"), load_model("builtin:vessels")
    drawn = [clean.source.annotation("vessels", position) for position in clean.source.table.index]

    def overlap(eyes: Eyes) -> np.ndarray:
        found = segmenter.predict(np.stack(eyes.images), np.stack(eyes.fields))["vessels"]
        return np.array(list(map(dice, as_mask(found), drawn)))

    degraded = clean.degraded("standard")
    best, worst = overlap(clean), overlap(degraded)
    print(f"Dice: clean {best.mean():.4f}, degraded {worst.mean():.4f}")
    for name, change in {"CLAHE": clahe, **enhancers}.items():
        gain = overlap(degraded.changed(change)) - worst
        print(f"{name}, Dice: {(worst + gain).mean():.4f}")
        clean.show(f"{name}, share recovered", lambda w, gain=gain: gain @ w / ((best - worst) @ w))


def quality(sets: Path, enhancers: Mapping[str, Change]) -> None:
    graders = {
        "trained": load_model(sets / "eyeq-quality"),
        "built-in": load_model("builtin:quality"),
    }
    rejects = Eyes.read(sets / "eyeq", split="test", quality="reject")
    for name, change in {"input": lambda image, fov: image, "CLAHE": clahe, **enhancers}.items():
        enhanced = rejects.changed(change)
        for kind, grader in graders.items():
            verdicts = enhanced.graded(grader).argmax(axis=1)
            rejects.show(f"{name}, {kind} grader, converted ratio", verdicts == GOOD)
            rejects.show(f"{name}, {kind} grader, no longer reject", verdicts != REJECT)


def dr(sets: Path, enhancers: Mapping[str, Change]) -> None:
    grader = load_model(sets / "dr-grader")
    clean = Eyes.read(sets / "odir", split="test", dr_grade="0,1,2,3,4")
    grades, degraded = clean.source.table["dr_grade"].to_numpy(), clean.degraded("standard")

    def statistics(eyes: Eyes) -> dict[str, Callable[[np.ndarray], float]]:
        chances = eyes.graded(grader)
        called = chances.argmax(axis=1)
        return {
            "AUROC": Ranking(grades >= 2, chances[:, 2:].sum(axis=1)).auroc,
            "healthy called diseased": lambda w: np.average(called > 0, 0, w * (grades == 0)),
        }

    before = statistics(degraded)
    for name, values in (("clean", statistics(clean)), ("degraded", before)):
        for label, statistic in values.items():
            clean.show(f"{name}, {label}", statistic)
    for name, change in enhancers.items():
        for label, after in statistics(degraded.changed(change)).items():
            clean.show(f"{name}, {label}", after)
            clean.show(f"{name}, its change", lambda w, a=after, b=before[label]: a(w) - b(w))


def speed(jpeg: Path, runs: Sequence[str], count: int = 8) -> None:
    """CPU seconds for each further copy of a JPEG file, beside a plain decode and encode."""

    def plain() -> float:
        start = time.process_time()
        Image.open(jpeg).save(io.BytesIO(), "JPEG", quality=95)
        return time.process_time() - start

    def command(run: str, files: int) -> float:
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch, "in")).mkdir()
            for number in range(files):
                (folder / f"{number}.jpg").write_bytes(jpeg.read_bytes())
            start = time.process_time()
            enhance(run, files=folder, out=Path(scratch, "out"), workers=1)
            return time.process_time() - start

    for run in runs:
        command(run, 1)  # loads the libraries
        each = (command(run, count + 1) - command(run, 1)) / count
        baseline = np.median([plain() for _ in range(count)])
        print(f"{run}, {jpeg.name}: {each:.3f} s; plain {baseline:.3f} s")


def enhancer_of(run: str) -> Change:
    model = load_model(run)
    return lambda image, fov: enhance_photograph(model, image, fov)[0]


if __name__ == "__main__":
    stages = {
        stage.__name__: stage
        for stage in (fidelity, spots, new_lesions, lesions, reflections, vessels, quality, dr)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("stages", nargs="+", choices=[*stages, "speed"])
    parser.add_argument("--runs", nargs="+", required=True)
    parser.add_argument("--jpegs", nargs="+", type=Path, default=[], help="files for `speed`")
    arguments = parser.parse_args()
    pick_device(exact=True)
    torch.set_grad_enabled(False)
    for stage in arguments.stages:
        print(f"== {stage}", flush=True)
        if stage == "speed":
            for jpeg in arguments.jpegs:
                speed(jpeg, arguments.runs)
        else:
            stages[stage](
                arguments.sets, {Path(run).name: enhancer_of(run) for run in arguments.runs}
            )
