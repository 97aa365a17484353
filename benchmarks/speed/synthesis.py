"""`generate`, its near-copy screen, and `assess` of what it makes."""

import json

import numpy as np
import torch
from inputs import Inputs, quietly
from steps import DEVICE
from timing import GPU, check, race, report

from hpc_retina import load_model
from hpc_retina.store.runs import SCREEN
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.synthesis.memorisation import Screen, stored_patterns
from hpc_retina.training.devices import pick_device


@torch.no_grad()
def _beside_bare_pass(inputs: Inputs, preset: str, count: int) -> None:
    with torch.enable_grad():
        run = inputs.generator("gan", preset)
    model = load_model(run).to(pick_device(exact=True))  # the precision that `generate` uses

    def bare(size: int, images: int) -> None:
        labels = torch.zeros(size, dtype=torch.long, device=DEVICE)
        for _ in range(images // size):
            model(torch.randn(size, model.noise_size, device=DEVICE), labels)

    def ours() -> None:
        quietly("generate", run, count=count, workers=1, out=inputs.empty("generated"))

    sizes = (16, 32, 64) if GPU else (1, 2, 4, 8)
    trials = race(2, {size: lambda size=size: bare(size, sizes[-1]) for size in sizes})
    best = min(sizes, key=lambda size: trials[size].min())
    # The bare pass has no fixed costs, so a fifth of the images gives its rate.
    few = max(1, count // 5 // best) * best
    times = race(inputs.amount(2, 1), {"ours": ours, "bare": lambda: bare(best, few)})
    rate, bare_rate = count / times["ours"], few / times["bare"]
    detail = (
        f"{np.median(rate):.1f} screened images a second over {count:,}, against "
        f"{np.median(bare_rate):.1f} at the bare pass's best batch, {best}."
    )
    report(f"Generate, {preset} GAN at 256 px", rate / bare_rate, detail)
    stored = ImageSet(inputs.out / "generated")
    first = stored.table.index[stored.table["redraws"] == 0][:8].tolist()
    gaps = [np.abs(model.sample([n])[0].astype(int) - stored.image(n)).max() for n in first]
    check("Grey levels from the same image drawn alone", max(gaps), 1)


def generate(inputs: Inputs) -> None:
    if GPU:
        _beside_bare_pass(inputs, "default", inputs.amount(1800, 8))
    _beside_bare_pass(inputs, "cpu", inputs.amount(6000 if GPU else 200, 8))


def screen(inputs: Inputs) -> None:
    """The screen's time for an image, against the number of training images that it knows."""
    images = ImageSet(inputs.large)
    pictures = np.stack([images.image(at) for at in range(inputs.amount(32, 8))])
    patterns = next(Screen.load(inputs.generator("gan") / SCREEN).spectra.pieces())
    for count in (1000, inputs.amount(20_000, 2000)):
        spectra = stored_patterns([])
        while len(spectra) < count:  # repeated, which does not change the time
            spectra.append(patterns[: count - len(spectra)])
        known = Screen(spectra, [""] * count, device=DEVICE)
        known.closest(pictures[:1])  # the first call reads the patterns
        works = {
            "in any pose": lambda known=known: known.closest(pictures),
            "upright": lambda known=known: known.closest(pictures, any_pose=False),
        }
        for name, times in race(inputs.amount(3, 1), works).items():
            report(f"Screen of {count:,}, {name}, ms an image", 1000 * times / len(pictures), "")


def assess(inputs: Inputs) -> None:
    count = inputs.amount(32, 12)
    run = inputs.run("gan", inputs.large, "smoke", size=64, where="split=train")
    drawn = quietly("generate", run, count=count, out=inputs.empty("drawn"))
    options = {"reference": inputs.large, "sample": 2 * count, "cache": inputs.empty("cache")}
    works = {
        name: lambda name=name: quietly("assess", drawn, out=inputs.empty(name), **options)
        for name in ("first", "cached")
    }
    times = race(1, works)
    detail = f"{times['cached'][0]:.1f} s against {times['first'][0]:.1f} s."
    name = f"Assess of {count} images against {2 * count}, cached"
    report(name, times["first"] / times["cached"], detail)
    before, after = (
        json.loads((inputs.out / name / "metrics.json").read_text())["figures"] for name in times
    )
    check("Sets with a figure that differs", sum(before[name] != after[name] for name in before), 0)
