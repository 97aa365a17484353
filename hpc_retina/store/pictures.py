"""Resizing images and laying them out for a person to look at."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hpc_retina.store.atomic import atomic_write


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """A square uint8 image at `size` px, antialiased; a bool mask stays one."""
    if len(image) == size:
        return image
    if image.dtype == bool:
        return resize(image.astype(np.uint8) * 255, size) >= 128
    return np.array(Image.fromarray(image).resize((size, size), Image.Resampling.LANCZOS))


def captioned(image: np.ndarray, text: str, size: int = 128) -> np.ndarray:
    """A copy at `size` px with `text` in its corner."""
    picture = Image.fromarray(resize(image, size))
    ImageDraw.Draw(picture).text((3, 1), text, "white", stroke_width=1, stroke_fill="black")
    return np.array(picture)


def grid_of(images: Sequence[np.ndarray] | np.ndarray, columns: int = 8) -> np.ndarray:
    """Equal uint8 (H, W, 3) images as one, row by row."""
    columns = min(columns, len(images))
    side = len(images[0]) + 2
    sheet = Image.new("RGB", (columns * side, math.ceil(len(images) / columns) * side), "#404040")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(image), (column * side + 1, row * side + 1))
    return np.array(sheet)


def write_grid(path: Path, images: Sequence[np.ndarray] | np.ndarray) -> None:
    with atomic_write(path) as scratch:
        Image.fromarray(grid_of(images)).save(scratch, "PNG")
