"""The figures of docs/figures/enhancement.md:  enhancement.py SETS STAGE... --runs RUN...

SETS holds `eyeq` and `odir` at 256 px, and `idrid` and `drive` at 512 px, from figures.sh.
Each figure is one that `assess --input` gives too. They are computed here in one process, without
the baselines and the report, which takes a tenth of the time.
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
from sklearn.linear_model import LogisticRegression

from hpc_retina import enhance, load_model
from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Ranking
from hpc_retina.metrics.fidelity import psnr, ssim
from hpc_retina.metrics.segmentation import as_mask, dice
from hpc_retina.nn.dinov2 import PATCH, published_shape
from hpc_retina.nn.filters import smooth
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.report.wording import interval
from hpc_retina.store.pretrained import fetch
from hpc_retina.store.resampling import resize_photograph
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.enhancement.baselines import clahe
from hpc_retina.tasks.enhancement.degradation import KINDS, degrade_photograph
from hpc_retina.tasks.enhancement.inference import as_batch, enhance_photograph
from hpc_retina.tasks.enhancement.measures import GOOD, REJECT, Photograph
from hpc_retina.tasks.enhancement.preservation import Lesions
from hpc_retina.tasks.enhancement.spots import (
    MIN_SPOT_AREA,
    RED_SPOT,
    new_spots,
    redness,
    spot_area,
)
from hpc_retina.tasks.grading.networks import Dinov2Grader
from hpc_retina.training.devices import pick_device, to_pictures, to_unit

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

    def degraded(self, kind: str) -> "Eyes":
        rows = zip(self.images, self.fields, self.source.table["id"], strict=True)
        return replace(self, images=[degrade_photograph(x, f, kind, i, 0)[0] for x, f, i in rows])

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
    dim = clean.degraded("dim")

    def has_spot(colour: str) -> Callable[..., torch.Tensor]:
        return lambda ours, theirs, mask: spot_area(new_spots(ours, [theirs], mask)[colour])

    def redder(ours: torch.Tensor, theirs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Also counts the rim, and pale places that have faded."""
        return spot_area((redness(ours, mask) - redness(theirs, mask)) * mask >= RED_SPOT)

    areas = {"red": has_spot("red"), "bright": has_spot("bright"), "any redder place": redder}
    for name, change in {"input": lambda image, fov: image, **enhancers}.items():
        enhanced = dim.changed(change)
        clean.show(f"{name}, gain in dB", enhanced.score(psnr, clean) - dim.score(psnr, clean))
        for label, area in areas.items():
            clean.show(f"{name}, {label}", enhanced.score(area, clean) >= MIN_SPOT_AREA)


def redder_places(sets: Path, enhancers: Mapping[str, Change]) -> None:
    """The plain difference in redness, in the eyes whose dim input it does not already flag."""
    clean = Eyes.read(sets / "odir", split="test", dr_grade="0")
    rows = list(zip(clean.images, clean.fields, clean.source.table["id"], strict=True))
    for veil_scale in (1, 0.4):
        flags = defaultdict(list)
        for image, fov, image_id in rows:
            original, mask = as_batch(image, fov)
            parameters = KINDS["dim"].seeded([image_id], 0)
            parameters["veil"] *= veil_scale
            dim = to_pictures(KINDS["dim"](original, mask, parameters))[0]
            before, interior = redness(original, mask), smooth(mask, 4) > 0.95

            def areas(picture: np.ndarray, fov=fov, before=before, interior=interior) -> list[bool]:
                images, mask = as_batch(picture, fov)
                redder = (redness(images, mask) - before) * mask >= RED_SPOT
                return [bool(spot_area(s) >= MIN_SPOT_AREA) for s in (redder, redder & interior)]

            if not areas(dim)[0]:
                for name, change in enhancers.items():
                    flags[name].append(areas(change(dim, fov)))
        for name, found in flags.items():
            counts = np.sum(found, axis=0)
            print(
                f"{name}, veil x{veil_scale}: whole field, interior {counts} of {len(found)}",
                flush=True,
            )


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


def linear_probe(train: Eyes, labels: np.ndarray, size: int) -> Callable[[Eyes], np.ndarray]:
    """Logistic regression on the features of the `cpu` grader. Gives class probabilities."""
    folder = fetch("facebook/dinov2-small")
    grader = Dinov2Grader(size, "", [0], published_shape(folder), round(size / PATCH)).eval()
    grader.backbone.load_published(folder)

    def features(eyes: Eyes) -> np.ndarray:
        pairs = zip(eyes.images, eyes.fields, strict=True)
        images = torch.tensor(np.stack([resize_photograph(*pair, size) for pair in pairs]))
        with grader.inference_precision().applied():
            parts = [grader.features(to_unit(part).permute(0, 3, 1, 2)) for part in images.split(8)]
        return torch.cat(parts).numpy()

    fitted = features(train)
    centre, spread = fitted.mean(0), fitted.std(0) + 0.1 * np.median(fitted.std(0))
    model = LogisticRegression(C=0.003, class_weight="balanced").fit(
        (fitted - centre) / spread, labels
    )
    return lambda eyes: model.predict_proba((features(eyes) - centre) / spread)


def quality(sets: Path, enhancers: Mapping[str, Change]) -> None:
    train = Eyes.read(sets / "eyeq", split="train")
    half = replace(train, images=train.images[::2], fields=train.fields[::2])
    grade = linear_probe(half, train.source.table["quality"].to_numpy()[::2], 128)
    rejects = Eyes.read(sets / "eyeq", split="test", quality="reject")
    for name, change in {"input": lambda image, fov: image, "CLAHE": clahe, **enhancers}.items():
        verdicts = grade(rejects.changed(change)).argmax(axis=1)
        rejects.show(f"{name}, converted ratio", verdicts == GOOD)
        rejects.show(f"{name}, no longer reject", verdicts != REJECT)


def dr(sets: Path, enhancers: Mapping[str, Change]) -> None:
    train = Eyes.read(sets / "odir", split="train", dr_grade="0,2,3,4")
    grade = linear_probe(train, train.source.table["dr_grade"].to_numpy() >= 2, 256)
    clean = Eyes.read(sets / "odir", split="test", dr_grade="0,1,2,3,4")
    grades, degraded = clean.source.table["dr_grade"].to_numpy(), clean.degraded("standard")

    def statistics(eyes: Eyes) -> dict[str, Callable[[np.ndarray], float]]:
        chance = grade(eyes)[:, 1]
        return {
            "AUROC": Ranking(grades >= 2, chance).auroc,
            "healthy called referable": lambda w: np.average(chance > 0.5, 0, w * (grades == 0)),
        }

    before = statistics(degraded)
    for name, values in (("clean", statistics(clean)), ("degraded", before)):
        for label, statistic in values.items():
            clean.show(f"{name}, {label}", statistic)
    for name, change in enhancers.items():
        for label, after in statistics(degraded.changed(change)).items():
            clean.show(f"{name}, {label}", after)
            clean.show(f"{name}, its change", lambda w, a=after, b=before[label]: a(w) - b(w))


def speed(runs: Sequence[str], count: int = 8) -> None:
    """CPU seconds for each further 4,256 x 2,832 JPEG file, beside a plain decode and encode."""
    retina = np.array(Image.fromarray(phantom(0, 708, "left").image).resize((2832, 2832)))
    noise = np.random.default_rng(0).integers(0, 6, (2832, 2832, 1), np.uint8)
    frame = np.pad(retina // 2 + noise, ((0, 0), (712, 712), (0, 0)))
    Image.fromarray(frame).save(jpeg := io.BytesIO(), "JPEG", quality=95)

    def plain() -> float:
        start = time.process_time()
        Image.open(jpeg).save(io.BytesIO(), "JPEG", quality=95)
        return time.process_time() - start

    def command(run: str, files: int) -> float:
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch, "in")).mkdir()
            for number in range(files):
                (folder / f"{number}.jpg").write_bytes(jpeg.getvalue())
            start = time.process_time()
            enhance(run, files=folder, out=Path(scratch, "out"), workers=1)
            return time.process_time() - start

    for run in runs:
        command(run, 1)  # loads the libraries
        each = (command(run, count + 1) - command(run, 1)) / count
        print(f"{run}: {each:.3f} s; plain {np.median([plain() for _ in range(count)]):.3f} s")


def enhancer_of(run: str) -> Change:
    model = load_model(run)
    return lambda image, fov: enhance_photograph(model, image, fov)[0]


if __name__ == "__main__":
    stages = {
        stage.__name__: stage
        for stage in (fidelity, spots, redder_places, new_lesions, lesions, vessels, quality, dr)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("stages", nargs="+", choices=[*stages, "speed"])
    parser.add_argument("--runs", nargs="+", required=True)
    arguments = parser.parse_args()
    pick_device(exact=True)
    torch.set_grad_enabled(False)
    for stage in arguments.stages:
        print(f"== {stage}", flush=True)
        if stage == "speed":
            speed(arguments.runs)
        else:
            stages[stage](
                arguments.sets, {Path(run).name: enhancer_of(run) for run in arguments.runs}
            )
