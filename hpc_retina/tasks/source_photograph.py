"""A user's photograph on its own pixel grid, and the way to a model's square and back."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from hpc_retina.errors import UserError
from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.crop import Field, crop_photograph, placement
from hpc_retina.ingest.fundus.decoding import decoding_errors, open_picture
from hpc_retina.ingest.fundus.reading import read_photograph
from hpc_retina.metrics.segmentation import as_mask
from hpc_retina.store.atomic import atomic_write
from hpc_retina.tasks.python_inputs import Picture, as_file_content

_JPEG = {"format": "JPEG", "quality": 95}
_SAVE_OPTIONS: Mapping[str, Mapping[str, Any]] = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif"), _JPEG),
    "tif": {"format": "TIFF"},
    "tiff": {"format": "TIFF"},
    "bmp": {"format": "BMP"},
    "ppm": {"format": "PPM"},
    "png": {"format": "PNG", "compress_level": 1},
}
"""By suffix, the formats that a picture keeps. Any other is written as PNG."""
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@dataclass(frozen=True)
class SourcePhotograph:
    """An upright RGB photograph and its field of view."""

    image: Image.Image
    field: Field

    @staticmethod
    def of(picture: Picture, size: int | None = None) -> "SourcePhotograph":
        """With `size`, a JPEG file may be decoded smaller, with enough pixels for `crop(size)`."""
        if isinstance(picture, str | os.PathLike):
            path = Path(picture).expanduser()
            if not path.is_file():
                raise UserError(f"{path} is not a file. Check the path.")
            name, content = str(path), path.read_bytes()
        else:
            name, content = "The picture", as_file_content(picture)
        try:
            photograph, field = read_photograph(content, size)
        except Unusable as reason:
            raise UserError(f"{name} cannot be used: {reason}.") from None
        return SourcePhotograph(photograph.image, field)

    def crop(self, size: int, oversampling: float = 3.0) -> tuple[np.ndarray, np.ndarray]:
        """The uint8 (size, size, 3) square that `ingest` would store, and its field of view."""
        return crop_photograph(self.image, self.field, size, oversampling)

    @property
    def field_width(self) -> float:
        """The longer side of the field of view, in the photograph's pixels."""
        return self.field.span(self.image.width)

    def square_box(self, size: int) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of `crop(size)` in the photograph. It may leave the frame."""
        x, y, width, height = placement(self.field, size)
        left, top, right, bottom = self._field_box()
        across, down = (right - left) / width, (bottom - top) / height
        left, top = left - x * across, top - y * down
        return left, top, left + size * across, top + size * down

    def fov(self) -> np.ndarray:
        """The field of view on the photograph's grid, bool (H, W)."""
        return self._fov

    @cached_property
    def _fov(self) -> np.ndarray:
        sides = zip(self.image.size, self.field.frame, strict=True)
        xs, ys = ((np.arange(side, dtype=float) + 0.5) * frame / side for side, frame in sides)
        return self.field.contains(xs, ys)

    def to_source(self, square: np.ndarray) -> np.ndarray:
        """A uint8 or float32 plane of a `crop`, resampled to (H, W), with 0 beyond the crop."""
        size, box = len(square), np.array(self.square_box(len(square)))
        start = np.ceil(box[:2]).clip(0).astype(int)
        stop = np.minimum(np.floor(box[2:]), self.image.size).astype(int)
        corners = (np.array([start, stop]) - box[:2]) * size / (box[2:] - box[:2])
        part = Image.fromarray(square).resize(
            tuple((stop - start).tolist()),
            Image.Resampling.BILINEAR,
            tuple(corners.ravel().clip(0, size).tolist()),
        )
        plane = np.zeros(self.image.size[::-1], square.dtype)
        plane[start[1] : stop[1], start[0] : stop[0]] = part
        return plane

    def mask_on_source(self, probabilities: np.ndarray) -> np.ndarray:
        """The bool (H, W) mask for the uint8 probabilities of a `crop`, inside the field."""
        return np.asarray(as_mask(self.to_source(probabilities)) & self._fov)

    def _field_box(self) -> list[float]:
        return (np.divide(self.field.box, self.field.frame * 2) * (self.image.size * 2)).tolist()


@dataclass(frozen=True)
class SourceFile(SourcePhotograph):
    """A photograph of `--files`, which writes its results under its own name.

    A result lies on the file's stored pixel grid and has the file's EXIF orientation, so the two
    match in a program that applies that tag and in one that ignores it. No other metadata is kept.
    """

    out: Path
    stem: str
    """Its results' path within `out`, without a suffix."""
    suffix: str
    data: bytes
    """The file's content."""
    written: list[str] = dataclasses.field(default_factory=list)

    def write_mask(self, name: str, probabilities: np.ndarray) -> None:
        """Write the uint8 probabilities of a `crop` as `<name>/<stem>.png`, of 0 and 255."""
        mask = self.mask_on_source(probabilities).view(np.uint8) * np.uint8(255)
        self._write(Image.fromarray(mask), f"{name}/{self.stem}", "png")

    def write_picture(self, picture: Image.Image | np.ndarray, description: str = "") -> None:
        """Write an upright picture of the photograph's size, in its format if that is common.

        `description` is stored in the file, except in BMP and PPM, which have no place for it.
        """
        image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        suffix = self.suffix if self.suffix.lower() in _SAVE_OPTIONS else "png"
        self._write(image, self.stem, suffix, description)

    def _write(self, image: Image.Image, stem: str, suffix: str, description: str = "") -> None:
        options, exif = dict(_SAVE_OPTIONS[suffix.lower()]), Image.Exif()
        orientation, subsampling = self._encoding
        if orientation in _UNDO_ORIENTATION:
            image = image.transpose(_UNDO_ORIENTATION[orientation])
            exif[ExifTags.Base.Orientation] = orientation
        if description and options["format"] == "PNG":
            options["pnginfo"] = PngImagePlugin.PngInfo()
            options["pnginfo"].add_text("Description", description)
        elif description:
            exif[ExifTags.Base.ImageDescription] = description
        if exif:
            options["exif"] = exif
        with atomic_write(self.out / f"{stem}.{suffix}") as scratch:
            image.save(scratch, **options, subsampling=subsampling)
        self.written.append(f"{stem}.{suffix}")

    @cached_property
    def _encoding(self) -> tuple[int, int]:
        """The EXIF orientation that decoding applied, and a JPEG's chroma subsampling.

        A TIFF file counts as upright, since Pillow turns it as it reads.
        """
        try:
            with decoding_errors():
                header = open_picture(self.data)
                exif = header.getexif() if "exif" in header.info else Image.Exif()
        except Unusable:  # a format that another library decoded, such as DICOM
            return 1, 0
        return exif.get(ExifTags.Base.Orientation, 1), max(JpegImagePlugin.get_sampling(header), 0)
