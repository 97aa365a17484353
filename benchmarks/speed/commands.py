"""Whole commands: `generate` and `assess` beside baselines, and all at ten times the data."""

import json
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from inputs import Inputs, quietly
from PIL import Image
from steps import DEVICE
from timing import COMMAND, GPU, ONE_CORE, check, command, race, report, spread

from hpc_retina import load_model
from hpc_retina.store.sets import ImageSet
from hpc_retina.training.devices import pick_device

# Times the command once its modules are imported, which would hide its growth.
MEASURED = """
import sys, time, hpc_retina
from hpc_retina.cli.main import main
getattr(hpc_retina, sys.argv[1])
start = time.perf_counter()
assert main(sys.argv[1:]) == 0
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - start, peak.split()[1])
"""


def generate(inputs: Inputs) -> None:
    # Briefly trained: the weights change neither the forward pass's time nor the screen's.
    short = {"size": 256, "batch_size": 8, "validations": 1, "compile": False}
    for preset, images, count in (("default", 16, 600), ("cpu", 400, 2000)):
        run = inputs.run("gan", inputs.large, preset, images=images, **short)
        _generate(inputs, run, preset, count * (3 if GPU else 1))


@torch.no_grad()
def _generate(inputs: Inputs, run: Path, preset: str, count: int) -> None:
    model = load_model(run).to(pick_device(exact=True))  # the precision that `generate` uses

    def bare(size: int, images: int) -> None:
        labels = torch.zeros(size, dtype=torch.long, device=DEVICE)
        for _ in range(images // size):
            model(torch.randn(size, model.noise_size, device=DEVICE), labels)

    def ours() -> None:
        quietly("generate", run, count=count, workers=1, out=inputs.empty("generated"))

    sizes = (16, 32, 64) if GPU else (1, 2, 4, 8)
    trials = race(2, {size: lambda size=size: bare(size, 2 * sizes[-1]) for size in sizes})
    best = min(sizes, key=lambda size: trials[size].min())
    # The bare pass has no fixed costs, so a fifth of the images gives its rate.
    few = count // 5 // best * best
    times = race(3, {"ours": ours, "bare": lambda: bare(best, few)})
    rate, bare_rate = count / times["ours"], few / times["bare"]
    detail = (
        f"{np.median(rate):.1f} images a second over {count:,}, against "
        f"{np.median(bare_rate):.1f} at the bare pass's best batch, {best}."
    )
    report(f"Generate, {preset} GAN at 256 px", rate / bare_rate, detail, least=0.8)
    stored = ImageSet(inputs.out / "generated")
    first = stored.table.index[stored.table["redraws"] == 0][:16].tolist()
    gaps = [np.abs(model.sample([n])[0].astype(int) - stored.image(n)).max() for n in first]
    check("Grey levels from the same image drawn alone", max(gaps), 1)


def assess(inputs: Inputs) -> None:
    data = inputs.eyeq(64)
    run = inputs.run("gan", data, "cpu", images=1600, validations=1)
    drawn = quietly("generate", run, count=1000, out=inputs.out / "drawn64")
    words = ["assess", drawn, "--reference", data, "--cache", inputs.out / "cache", "--out"]

    def first() -> None:
        inputs.empty("cache")
        command(*words, inputs.empty("first"))

    times = race(2, {"first": first, "cached": lambda: command(*words, inputs.empty("cached"))})
    detail = f"{np.median(times['cached']):.1f} s against {np.median(times['first']):.0f} s."
    report("Assess of 1,000 images, cached", times["first"] / times["cached"], detail, least=10)
    before, after = (
        json.loads((inputs.out / name / "metrics.json").read_text())["figures"] for name in times
    )
    check("Sets with a figure that differs", sum(before[name] != after[name] for name in before), 0)


def start(inputs: Inputs) -> None:
    inputs.eyeq(64)
    for words in (["--help"], ["train", "enhancer", "--help"], ["status", inputs.out]):
        times = race(9, {"": lambda words=words: command(*words)})[""]
        report(
            f"Seconds for {' '.join(w for w in words if isinstance(w, str))}", times, "", most=0.5
        )
        traced = [sys.executable, "-X", "importtime", COMMAND, *map(str, words)]
        lines = subprocess.run(traced, capture_output=True, text=True, check=True).stderr
        names = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
        check("Imports of torch or Ray", len(names & {"torch", "ray"}), 0)


def tenfold(inputs: Inputs) -> None:
    photographs = sorted(inputs.real("fundus/eyepacs_200px").rglob("*.jpeg"))
    data = inputs.eyeq(128)
    models = {
        method: inputs.run(method, data, preset, images=64, size=128, validations=1)
        for method, preset in (("gan", "cpu"), ("enhancer", "cpu"), ("grader", "smoke"))
    }
    folder = inputs.real("oct/duke_dme")
    scans = quietly("ingest", folder, dataset="duke-dme", out=inputs.out / "duke")
    models["layers"] = inputs.run("layers", scans, "smoke")
    volumes = list(islice(cycle(sorted(folder.glob("*.mat"))), 20))

    def once(name: str) -> dict[str, list[list[float]]]:
        costs = defaultdict(list)
        for every in (10, 1):
            out = inputs.empty(name)
            for kind, files in (("photographs", photographs), ("volumes", volumes)):
                (out / kind).mkdir(parents=True)
                for number, file in enumerate(files[::every]):
                    shutil.copyfile(file, out / kind / f"Subject_{number}{file.suffix}")
            for row, words in _commands(models, len(photographs) // every).items():
                line = [sys.executable, "-c", MEASURED, *map(str, words)]
                printed = subprocess.check_output(line, cwd=out, env=ONE_CORE, text=True)
                costs[row].append([float(word) for word in printed.split()[-2:]])
        return costs

    with ThreadPoolExecutor(2) as pool:  # a round on each core
        rounds = list(pool.map(once, ("tenfold-a", "tenfold-b")))
    for row in rounds[0]:
        small, large = np.transpose([costs[row] for costs in rounds], (1, 2, 0))
        time, memory = large / small
        within = "met" if np.median(memory) <= 1.2 else "MISSED"
        detail = (
            f"{np.median(large[0]):.1f} s. Memory {spread(memory)}; at most 1.2: {within}. "
            f"{np.median(large[1]) / 1024:.0f} MB."
        )
        report(f"Ten times the data, {row}", time, detail, most=11)


def memory(inputs: Inputs, counts: tuple[int, int] = (20_000, 200_000)) -> None:
    """Peak memory at two sizes of set, and so at a million. Tiny images leave what grows."""
    lines = [
        "ingest ../photographs.zip --size 16 --out set",
        "train gan --data set --preset smoke --out run",
        "generate run --count 100 --out drawn",
    ]
    peaks = []
    for count in counts:
        (out := inputs.empty("memory") / "out").mkdir(parents=True)
        _write_tiny_photographs(out.parent / "photographs.zip", count)
        commands = ([sys.executable, "-c", MEASURED, *line.split()] for line in lines)
        printed = (subprocess.check_output(words, cwd=out, env=ONE_CORE) for words in commands)
        peaks.append([int(text.split()[-1]) / 1024 for text in printed])
        print(f"{count:,} images: {[round(peak) for peak in peaks[-1]]} MB.", flush=True)
    for line, small, large in zip(lines, *peaks, strict=True):
        million = large + (large - small) * (10**6 - counts[1]) / (counts[1] - counts[0])
        report(f"MB for a million, {line.split()[0]}", np.array([million]), "", most=6144)


def _write_tiny_photographs(path: Path, count: int) -> None:
    """Orange discs, each with a texture of its own, two to a patient."""
    rng, (y, x) = np.random.default_rng(0), np.ogrid[-32:32, -32:32]
    disc = (np.hypot(y, x) < 30)[..., None] * np.array([200, 110, 50])
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(count):
            pixels = disc * rng.uniform(0.7, 1, (16, 16, 1)).repeat(4, 0).repeat(4, 1)
            with archive.open(f"{number // 2}_{('left', 'right')[number % 2]}.jpg", "w") as file:
                Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG")


def _commands(models: dict[str, Path], count: int) -> dict[str, list[object]]:
    """Each row's command, in an order in which its inputs exist."""
    lines = {
        "ingest": "ingest photographs --size 128 --out set",
        "generate": f"generate gan --count {count} --out drawn",
        "degrade": "degrade --data set --out degraded",
        "enhance": "enhance enhancer --data degraded --out enhanced",
        "grade": "grade grader --data set --out grades",
        "assess_synthesis": "assess drawn --reference set --no-features --out realism",
        "assess_enhancement": "assess enhanced --input degraded --reference set --out gains",
        "export": "export set --out files",
        "verify": "verify set",
        "ingest_scans": "ingest volumes --dataset duke-dme --out scans",
        "segment": "segment layers --data scans --out segmented",
        "assess_layers": "assess segmented --out thickness",
    }
    return {row: [models.get(word, word) for word in line.split()] for row, line in lines.items()}
