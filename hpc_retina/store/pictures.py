"""Pictures for people to look at: thumbnails, grids and B-scans with their boundaries."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hpc_retina.store.atomic import atomic_write

_LINE_COLOURS = "#ff5252 #ffb300 #eeff41 #00e676 #18ffff #448aff #e040fb #ff80ab #b2ff59 #ffffff"


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """A square uint8 image at `size` px, antialiased; a bool mask stays one."""
    if len(image) == size:
        return image
    if image.dtype == bool:
        return resize(image.astype(np.uint8) * 255, size) >= 128
    return np.array(Image.fromarray(image).resize((size, size), Image.Resampling.LANCZOS))


def thumbnail(image: np.ndarray, largest: int) -> np.ndarray:
    return resize(image, min(len(image), largest))


def captioned(image: np.ndarray, text: str, size: int = 128) -> np.ndarray:
    """A copy at `size` px with `text` in its corner. A text that is too long loses its start."""
    picture = Image.fromarray(resize(image, size))
    pen, line = ImageDraw.Draw(picture), " ".join(text.split())
    shorter = (f"...{line[start:]}" for start in range(1, len(line)))
    line = next((s for s in chain([line], shorter) if pen.textlength(s) <= size - 6), "")
    pen.text((3, 1), line, "white", stroke_width=1, stroke_fill="black")
    return np.array(picture)


def grid_of(images: Sequence[np.ndarray] | np.ndarray, columns: int = 8) -> np.ndarray:
    """Lay out square uint8 images of one size in a grid, row by row."""
    columns = min(columns, len(images))
    side = len(images[0]) + 2
    sheet = Image.new("RGB", (columns * side, math.ceil(len(images) / columns) * side), "#404040")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(image), (column * side + 1, row * side + 1))
    return np.array(sheet)


def write_grid(path: Path, images: Sequence[np.ndarray] | np.ndarray, columns: int = 8) -> None:
    with atomic_write(path) as scratch:
        Image.fromarray(grid_of(images, columns)).save(scratch, "PNG", compress_level=2)


def line_colour(boundary: int) -> str:
    colours = _LINE_COLOURS.split()
    return colours[boundary % len(colours)]


def overlay(
    bscan: np.ndarray,
    boundaries: np.ndarray | None,
    size: tuple[int, int],
    dotted: np.ndarray | None = None,
) -> np.ndarray:
    """A B-scan as an RGB picture of `size` (width, height), with its (K, columns) boundaries."""
    grey = (bscan * (255 / np.iinfo(bscan.dtype).max)).round().astype(np.uint8)
    picture = Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR).convert("RGB")
    pen = ImageDraw.Draw(picture)
    across = (np.arange(bscan.shape[1]) + 0.5) * size[0] / bscan.shape[1]

    def points(line: np.ndarray) -> np.ndarray:
        return np.column_stack([across, (line + 0.5) * size[1] / len(bscan)])

    for number, line in enumerate(() if boundaries is None else boundaries):
        for stretch in np.ma.clump_unmasked(np.ma.masked_invalid(line)):
            pen.line(points(line)[stretch].ravel().tolist(), line_colour(number))
    for line in () if dotted is None else dotted:
        spaced = points(line)[:: max(1, round(5 * bscan.shape[1] / size[0]))]
        pen.point(spaced[np.isfinite(spaced[:, 1])].ravel().tolist(), "white")
    return np.array(picture)
