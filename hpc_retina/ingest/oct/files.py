"""Reading one listed file or folder with the right reader, along with its masks."""

import pkgutil
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.catalogue import Item
from hpc_retina.ingest.fundus.decoding import decoding_errors
from hpc_retina.ingest.oct import layer_masks, matlab, pictures
from hpc_retina.ingest.oct.config import LAYERS, SECOND_LAYERS, Scans
from hpc_retina.ingest.oct.formats import format_of
from hpc_retina.ingest.oct.frames import (
    Reading,
    ScanFile,
    SkippedSeries,
    check_shape,
    plain_volume,
    with_drawn_lines,
)
from hpc_retina.ingest.oct.listing import file_name
from hpc_retina.ingest.oct.scan_facts import apply_facts
from hpc_retina.ingest.sources import Entry, fold
from hpc_retina.store.volumes import Volume

_DAMAGED = "it is damaged or cut short"
"""A library's own message is not added, because it can quote a header."""

Read = Callable[[Entry], bytes]
Skip = Callable[[str, str], None]
"""Records the name of a file that is left out, and the reason."""


def require_libraries(items: Sequence[Item]) -> None:
    """Refuse files whose reader needs an extra that is not installed."""
    examples = {format_of(entry.suffix): entry for item in items for entry in item.files()}
    for kind, entry in examples.items():
        if kind.extra and not find_spec(kind.extra[0]):
            raise UserError(
                f"{entry.name} is a {kind.name} file, which needs {kind.extra[0]}.\n"
                f"Install it with: pip install 'hpc-retina[{kind.extra[1]}]'"
            )


def read_item(item: Item, recipe: Scans | None, read: Read, skip: Skip) -> dict[str, Reading]:
    """The volumes of one file or folder, by id. Without a `recipe`, single pictures are no scans.

    Where a file holds several, their ids end in #1, #2 and so on. A series that is skipped keeps
    its number.
    """
    facts = recipe or Scans()
    series: list[Reading | SkippedSeries]
    if item.pages:
        series = [Reading(_read_folder(item, facts, read, skip))]
    else:
        series = _read_file(item.entry, recipe, read)
    numbered = dict(enumerate(series, 1))
    readings = {n: reading for n, reading in numbered.items() if isinstance(reading, Reading)}
    reasons = {n: lost.reason for n, lost in numbered.items() if isinstance(lost, SkippedSeries)}
    if not readings:
        raise Unusable(next(iter(reasons.values()), "it holds no OCT scan"))
    for number, reason in reasons.items():
        skip(item.entry.name, f"scan #{number} is left out: {reason}")
    if item.masks and 1 in readings:
        drawn = _with_masks(readings[1].volume, [item], facts, read, skip)
        readings[1] = readings[1]._replace(volume=drawn)
    completed = apply_facts(list(readings.values()), facts, item)
    if item.pages:
        _check_numbering([page.entry.stem for page in item.pages], completed[0].volume.pattern)
    ids = [item.id] if len(series) == 1 else [f"{item.id}#{number}" for number in readings]
    return dict(zip(ids, completed, strict=True))


def _open(entry: Entry, recipe: Scans | None, read: Read) -> ScanFile:
    # In the order of their archive, since going back in a compressed one starts it again.
    files = sorted([entry, *entry.companions], key=lambda file: file.address or 0)
    companions = {fold(file_name(file.name)): read(file) for file in files}
    if not (data := companions.pop(fold(file_name(entry.name)))):
        raise Unusable("the file is empty")
    return ScanFile(file_name(entry.name), data, recipe, companions)


def _read_file(entry: Entry, recipe: Scans | None, read: Read) -> list[Reading | SkippedSeries]:
    reader = pkgutil.resolve_name(f"{__package__}.{format_of(entry.suffix).reader}")
    file = _open(entry, recipe, read)
    with decoding_errors(_DAMAGED):
        return list(reader(file))


def _read_folder(item: Item, recipe: Scans, read: Read, skip: Skip) -> Volume:
    bscans = []
    for page in item.pages:
        name = file_name(page.entry.name)
        try:
            data = read(page.entry)
            with decoding_errors(_DAMAGED):
                bscan, *others = map(pictures.grey, pictures.pages(data))
        except Unusable as reason:
            raise Unusable(f"its B-scan {name} is unusable: {reason}") from None
        if others:
            raise Unusable(f"{name} is itself a stack of B-scans: leave out --by-folder")
        check_shape(len(item.pages), *bscan.shape)
        bscans.append(bscan)
    volume = plain_volume(pictures.stack_pictures(bscans), recipe)
    return _with_masks(volume, item.pages, recipe, read, skip)


def _check_numbering(stems: Sequence[str], pattern: str) -> None:
    """Refuse a folder with a missing, repeated or misplaced B-scan, which would shift the rest."""
    numbers = [[float(number) for number in re.findall(r"\d+", stem)] for stem in stems]
    counters = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    alike = len({re.sub(r"\d+", "0", stem.casefold()) for stem in stems}) == 1
    steps = np.diff(counters[0]) if alike and counters else np.zeros(1)
    if pattern == "volume" and not steps.all():
        raise Unusable(
            "the names of its pictures do not give their order: number them, as in scan1 and "
            "scan2, and move any others away"
        )
    if (pattern == "volume" or len(counters) == 1) and steps.max() > steps.min() > 0:
        raise Unusable(f"a B-scan is missing after {stems[int(steps.argmax())]}")


def _with_masks(
    volume: Volume, owners: Sequence[Item], recipe: Scans, read: Read, skip: Skip
) -> Volume:
    """The volume with the boundaries from the masks of `owners`: its file, or its pictures."""
    scans, rows, columns = volume.shape
    scans_each = scans // len(owners)
    graders: dict[str, np.ndarray] = {}
    for number, owner in enumerate(owners):
        for grader, entry in owner.masks.items():
            try:
                file = _open(entry, recipe, read)
                with decoding_errors(_DAMAGED):
                    lines = _mask_lines(file, entry.suffix, (scans_each, rows, columns), recipe)
            except Unusable as reason:
                skip(entry.name, str(reason))
                continue
            if grader not in graders:
                shape = scans, len(recipe.boundaries), columns
                graders[grader] = np.full(shape, np.nan, np.float32)
            graders[grader][number * scans_each : (number + 1) * scans_each] = lines
    return with_drawn_lines(volume, graders.get(LAYERS), graders.get(SECOND_LAYERS), recipe)


def _mask_lines(
    file: ScanFile, suffix: str, shape: tuple[int, int, int], recipe: Scans
) -> np.ndarray:
    if suffix == "mat" and recipe.mat and recipe.mat.lines:
        if (lines := matlab.read_lines(file.data, recipe.mat.lines, shape, recipe)) is None:
            raise Unusable(f"it has no variable {recipe.mat.lines}")
        return lines
    if not recipe.regions:
        raise Unusable("the recipe lists no regions for this mask")
    pages = layer_masks.mask_pages(file, suffix, shape)
    return np.stack([layer_masks.mask_boundaries(p, recipe.regions, recipe.ignored) for p in pages])
