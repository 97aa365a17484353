"""From camera files to shards, and from shards to batches."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from inputs import Inputs, quietly
from PIL import Image
from steps import loop_of
from timing import GPU, check, race, report, seconds
from torch.utils.data import DataLoader, Dataset

from hpc_retina.ingest.fundus.crop import crop_photograph, find_field
from hpc_retina.store.image_dataset import ImageDataset
from hpc_retina.store.sets import ImageSet
from hpc_retina.training import loader
from hpc_retina.training.devices import pick_device, prefetch
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.loop import TrainingLoop
from hpc_retina.training.method import Sampler

SIDE, BATCH = 256, 32


def ingest(inputs: Inputs) -> None:
    originals = sorted(inputs.real("fundus/originals").glob("*.jp*g"))
    pixels = {file: np.prod(Image.open(file).size) for file in originals}
    originals = [file for file in originals if pixels[file] > 2e6]
    (folder := inputs.empty("camera")).mkdir()
    files = [
        shutil.copyfile(file, folder / f"{copy}-{file.name}")
        for copy in range(inputs.amount(15, 1))
        for file in originals
    ]

    few = len(originals)

    def plain() -> None:
        for file in files[:few]:  # with no fixed costs, some files give its rate
            Image.open(file).convert("RGB").resize((SIDE, SIDE))

    def ours() -> Path:
        return quietly("ingest", folder, workers=1, out=inputs.empty("camera-set"))

    stored = ImageSet(ours())
    times = race(inputs.amount(3, 1), {"plain": plain, "ours": ours})
    plain_s, our_s = times["plain"] / few, times["ours"] / len(files)
    plain_ms, our_ms = 1000 * np.median(plain_s), 1000 * np.median(our_s)
    size = np.mean([pixels[file] for file in originals]) / 1e6
    detail = f"{our_ms:.1f} against {plain_ms:.0f} ms for each of {len(files)} of {size:.1f} MP."
    report("Ingest, whole command", plain_s / our_s, detail)
    places, gaps = dict(zip(stored.table["id"], stored.table.index, strict=True)), []
    for file in originals:
        whole = Image.open(file).convert("RGB")
        image, field = crop_photograph(whole, find_field(whole), SIDE)
        gaps.append(
            np.abs(stored.image(places[f"0-{file.stem}"]) - image.astype(int))[field].mean()
        )
    check("Mean grey levels from the crop of a full decode, worst file", max(gaps), 2)


class PngFiles(Dataset[torch.Tensor]):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(np.array(Image.open(self.files[index]).convert("RGB")))


def batches(inputs: Inputs) -> None:
    dataset = ImageDataset.of([ImageSet(inputs.large)], SIDE)
    folder = quietly("export", inputs.large, out=inputs.out / f"{inputs.large.name}-png")
    files = PngFiles([folder / "images" / f"{name}.png" for name in dataset.table["id"]])
    steps = range(len(dataset) // BATCH)

    def read(step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = Sampler(0, range(step * BATCH, (step + 1) * BATCH)).rows(len(dataset))
        return dataset.images(rows), dataset.masks(rows)

    reader = ThreadPoolExecutor(1)
    works = {
        "plain": lambda: sum(map(len, DataLoader(files, BATCH, shuffle=True, drop_last=True))),
        "ours": lambda: sum(map(len, prefetch(read, steps, reader))),
    }
    times = race(inputs.amount(3, 1), works, time.perf_counter)
    plain_us, our_us = (1e6 * np.median(one) / len(steps) / BATCH for one in times.values())
    detail = f"{our_us:.0f} µs an image with its mask, against {plain_us:.0f}; one reader each."
    report("Shuffled batches", times["plain"] / times["ours"], detail)
    gap = dataset.pictures(range(BATCH)) != next(iter(DataLoader(files, BATCH))).numpy()
    check("Pixels that differ from the PNG files'", gap.sum(), 0)
    preset = "default" if GPU else "cpu"
    for method in ("enhancer", "gan"):
        with closing(loop_of(inputs, method, preset, compile=False)) as loop:
            shares = np.array(list(islice(_waiting(loop, 20 if GPU else 2), 1, 4)))
        report(f"% of a step spent waiting, {method} {preset}", 100 * shares, "Not compiled.")


def resizing_loader(inputs: Inputs) -> None:
    """Images a second from a 512 px set reduced to 256 px, by two DataLoader workers."""
    files = inputs.photographs("fundus/odir", inputs.amount(400, 9))
    stored = ImageSet(quietly("ingest", files, size=512, workers=2, out=inputs.out / "odir512"))
    dataset = ImageDataset.of([stored], SIDE)

    def batch(sampler: Sampler) -> dict[str, np.ndarray]:
        rows = sampler.rows(len(dataset))
        return {"images": dataset.images(rows), "masks": dataset.masks(rows)}

    config = SimpleNamespace(batch_size=BATCH, seed=0)
    method = SimpleNamespace(config=config, batch=batch, batch_in_one_process=False)
    steps, worker = range(inputs.amount(200, 4)), DistributedContext(pick_device())

    def read() -> None:
        for _ in loader.batches(method, worker, steps, workers=2):
            pass

    rates = len(steps) * BATCH / race(3, {"": read}, time.perf_counter)[""]
    report("Images a second on two cores, 512 to 256 px", rates, "With the workers' start.")
    rows = range(len(dataset))
    parts = {
        "read and checked": lambda: [stored.image(row).shape for row in rows],
        "and resized, with its mask": lambda: [
            (dataset.images(some).shape, dataset.masks(some).shape)
            for some in dataset.spread(len(rows), BATCH)
        ],
    }
    for name, times in race(3, parts, time.process_time).items():
        report(f"    ms for an image, {name}", 1000 * times / len(rows), "")


def _waiting(loop: TrainingLoop, steps: int) -> Iterator[float]:
    stream = loader.batches(loop.method, loop.distributed, range(10**6))
    waits: list[float] = []

    def train() -> None:
        for _ in range(steps):
            start = time.perf_counter()
            batch = next(stream)
            waits.append(time.perf_counter() - start)
            loop.step(batch)

    while True:
        total = seconds(train, time.perf_counter)
        yield sum(waits[-steps:]) / total
