"""The training eyes: finding their masks, tracing them in parallel, and keeping the result."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from hpc_retina.builtin import locate
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.nn.filters import find_disc
from hpc_retina.store.atomic import digest, has_appeared
from hpc_retina.store.image_dataset import PREDICTED, ImageDataset
from hpc_retina.store.resampling import resize_mask
from hpc_retina.store.runs import Run
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.tasks.segmentation.model import NEAR, Segmenter
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import LESIONS, TracedEye, lesions_of_grade
from hpc_retina.tasks.synthesis.vessel_gan.description import describe, disc_traits
from hpc_retina.tasks.synthesis.vessel_gan.strokes import TRACING_SIDE
from hpc_retina.training.devices import thread_map
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.models import model_of
from hpc_retina.training.precision import feature_precision

LESION_SEGMENTER = "builtin:lesions"
_EYES_PER_FILE = 32
_REPORTS = 10
_WELL_INSIDE = 0.85


def spread_over_classes(labels: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, in order. A class loses rows only if it has more than its even share."""
    ranks = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        ranks[members] = np.random.default_rng(0).permutation(len(members))
    return np.sort(np.argsort(ranks, kind="stable")[:count])


class MaskSource:
    """Each image's masks: the set's own where it has them, and else a segmenter's."""

    def __init__(self, dataset: ImageDataset, segmenter: Path, with_lesions: bool) -> None:
        self.dataset, self._with_lesions = dataset, with_lesions
        self._vessel_run = segmenter
        names = ("vessels", "optic_disc", *LESIONS)
        self._in_set = {name: dataset.has_annotation(PREDICTED + name) for name in names}
        self._models: dict[Path, Segmenter] = {}

    @cached_property
    def identity(self) -> str:
        """Changes with anything that would change the masks."""
        sets = [images.identity for images in self.dataset.sets]
        return digest([sets, self.dataset.size, Run(self._vessel_run).identity, self._with_lesions])

    def _missing(self, row: int) -> tuple[list[str], list[str]]:
        """The masks of `row` that are read from the set, and those that must be predicted."""
        lesions = (
            lesions_of_grade(self.dataset.table["dr_grade"].iloc[row]) if self._with_lesions else ()
        )
        stored = [name for name in ("vessels", "optic_disc", *lesions) if self._in_set[name][row]]
        # Where a set has one lesion's mask, the lack of another's means that there is none.
        wanted = ("vessels", "optic_disc", *(lesions if set(LESIONS).isdisjoint(stored) else ()))
        return stored, [name for name in wanted if name not in stored]

    def _run_for(self, name: str) -> Path:
        return self._vessel_run if name == "vessels" else locate(LESION_SEGMENTER)

    def segmenters(self, rows: np.ndarray) -> list[Run]:
        """The runs that the images `rows` need."""
        needed = {self._run_for(name) for row in rows for name in self._missing(row)[1]}
        return [Run(path) for path in sorted(needed)]

    def load(self, rows: np.ndarray, device: torch.device) -> None:
        self._models = {
            run.path: model_of(run, Segmenter).to(device) for run in self.segmenters(rows)
        }

    def masks(self, row: int) -> dict[str, np.ndarray]:
        """Bool masks of TRACING_SIDE px, found in the image at the size that the set stores."""
        index, position = self.dataset.places[row].tolist()
        images, (stored, predicted) = self.dataset.sets[index], self._missing(row)
        large = ImageDataset(
            self.dataset.sets, TRACING_SIDE, self.dataset.table, self.dataset.places
        )
        masks = {name: large.annotations(PREDICTED + name, [row])[0][0, 0] for name in stored}
        picture, field = images.image(position), resize_mask(images.mask(position), images.size)
        if "vessels" in predicted:
            model = self._models[self._vessel_run]
            masks["vessels"] = _segment(model, picture, field)[vessel_mask_of(model)]
        if others := [name for name in predicted if name != "vessels"]:
            search = _find_only_the_disc if others == ["optic_disc"] else _segment
            found = search(self._models[locate(LESION_SEGMENTER)], picture, field)
            masks |= {name: found[name] for name in others}
        return masks


def _segment(
    model: Segmenter,
    picture: np.ndarray,
    field: np.ndarray,
    near: tuple[float, float] | None = None,
) -> dict[str, np.ndarray]:
    with feature_precision(model.device).applied():
        found = model.predict(picture[None], field[None], TRACING_SIDE, near)
    return {name: as_mask(levels[0]) for name, levels in found.items()}


def _find_only_the_disc(
    model: Segmenter, picture: np.ndarray, field: np.ndarray
) -> dict[str, np.ndarray]:
    """Search around the brightest place first, which takes a fifth of the time."""
    down, across = find_disc(picture.transpose(2, 0, 1), field[None])
    near = down + 0.5, across + 0.5
    found = _segment(model, picture, field, near)
    offsets = np.abs(np.argwhere(found["optic_disc"]) / TRACING_SIDE - near)
    is_whole = disc_traits(found["optic_disc"]) and offsets.max() < _WELL_INSIDE * NEAR
    return found if is_whole else _segment(model, picture, field)


def vessel_mask_of(model: Segmenter) -> str:
    """The name under which `model` predicts the vessels."""
    names = [name for name in model.masks if model.kinds[name] == "vessels"]
    if "vessels" not in names and len(names) != 1:
        raise UserError(
            f"--segmenter predicts {', '.join(model.masks)}. Give a run that has one mask of all "
            "the vessels."
        )
    return "vessels" if "vessels" in names else names[0]


class TracedEyes:
    """The images `rows` of a dataset, as `TracedEye`s.

    They are traced a file at a time into `cache`, so a restart continues where it stopped.
    """

    def __init__(self, source: MaskSource, rows: np.ndarray, cache: Path | None) -> None:
        self._source, self._rows, self._cache = source, rows, cache
        self._parts = np.split(rows, range(_EYES_PER_FILE, len(rows), _EYES_PER_FILE))
        self._eyes: dict[int, dict[str, np.ndarray]] = {}
        self._read: set[int] = set()

    def _file(self, part: int) -> Path | None:
        ids = self._source.dataset.table["id"].iloc[self._parts[part]].tolist()
        name = f"traced-{digest([self._source.identity, ids])[:16]}.safetensors"
        return self._cache and self._cache / name

    def prepare(self, distributed: DistributedContext, should_stop: Callable[[], bool]) -> bool:
        """Trace this worker's share of what is not in the cache yet. False if told to stop."""
        mine = list(range(len(self._parts)))[distributed.rank :: distributed.world_size]
        # A search's trials share a cache. In different orders, they also share the work.
        random.Random().shuffle(mine)
        rounds = math.ceil(len(self._parts) / distributed.world_size)
        self._source.load(self._rows, distributed.device)
        for done in range(rounds):
            if done < len(mine) and not self._is_cached(mine[done]):
                if distributed.is_main and done % math.ceil(rounds / _REPORTS) == 0:
                    say(f"Tracing the vessels of {len(self._rows):,} images: {done / rounds:.0%}.")
                self._trace(mine[done])
            distributed.barrier()
            if distributed.broadcast(distributed.is_main and should_stop()):
                return False
        usable = len(self.usable)  # read here, before any loader process is forked
        if distributed.is_main and usable < len(self._rows):
            say(
                f"Learning from {usable:,} of {len(self._rows):,} images. In the others, the optic "
                "disc and both arcades were not found."
            )
        return True

    def _is_cached(self, part: int) -> bool:
        return bool((file := self._file(part)) and has_appeared(file))

    def _trace(self, part: int) -> None:
        dataset, rows = self._source.dataset, self._parts[part].tolist()

        def trace(row: int) -> TracedEye | None:
            return describe(
                dataset.pictures([row])[0], dataset.masks([row])[0, 0], self._source.masks(row)
            )

        arrays = {
            f"{place}.{name}": torch.from_numpy(array.astype(np.float16))
            for place, eye in enumerate(thread_map(trace, rows))
            for name, array in (asdict(eye) if eye else {}).items()
        }
        if file := self._file(part):
            write_tensors(file, "traced", arrays, {})
        self._keep(part, arrays)

    def _keep(self, part: int, arrays: dict[str, torch.Tensor]) -> None:
        for key, array in arrays.items():
            place, name = key.split(".")
            self._eyes.setdefault(int(self._parts[part][int(place)]), {})[name] = array.numpy()
        self._read.add(part)

    @cached_property
    def usable(self) -> np.ndarray:
        """The rows that could be traced."""
        for part in sorted(set(range(len(self._parts))) - self._read):
            if (file := self._file(part)) and has_appeared(file):
                self._keep(part, read_tensors(file, "traced")[0])
            else:
                self._source.load(self._rows, torch.device("cpu"))
                self._trace(part)
        if not self._eyes:
            raise UserError(
                f"None of the {len(self._rows):,} images shows an optic disc with both arcades.\n"
                "Train on sharp photographs of the posterior pole, ingested at 256 px or more."
            )
        return np.array(sorted(self._eyes))

    def __getitem__(self, row: int) -> TracedEye:
        stored = self._eyes[row]
        return TracedEye(*(stored[field.name].astype(np.float32) for field in fields(TracedEye)))
