"""Reading B-scans from pictures: one to a file, or as the pages of a TIFF stack."""

import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from hpc_retina.ingest.archives import Unusable
from hpc_retina.ingest.fundus.decoding import open_picture
from hpc_retina.ingest.oct.frames import Reading, ScanFile, check_shape, full_range, plain_volume

_SUBFILE_TYPE_TAG = 254
_DESCRIPTION_TAG = 270
_THUMBNAIL_BIT = 1
_MAX_CHROMA = 12
"""Mean difference between a pixel's colour channels; a burnt-in line or icon stays far below."""


def read_picture(file: ScanFile) -> Iterator[Reading]:
    """A stack as a volume. A single picture is a B-scan only if the user has said so."""
    bscans = [grey(page) for page in pages(file.data)]
    if len(bscans) == 1 and file.recipe is None:
        raise Unusable("it is a single picture: pass --modality oct if it is a B-scan")
    yield Reading(plain_volume(stack_pictures(bscans), file.recipe))


def stack_pictures(bscans: Sequence[np.ndarray]) -> np.ndarray:
    """(scans, rows, columns), as a set stores them."""
    if len({(bscan.shape, bscan.dtype) for bscan in bscans}) > 1:
        raise Unusable("its B-scans differ in size or bit depth")
    return full_range(np.stack(bscans))


def pages(data: bytes) -> Iterator[Image.Image]:
    """Every page but the thumbnails."""
    image = open_picture(data)
    with warnings.catch_warnings(record=True, action="always") as complaints:
        count = getattr(image, "n_frames", 1) if image.format != "MPO" else 1
    # Pillow only warns when the list of pages breaks off, and then counts too few.
    if any(re.search("corrupt|truncated", str(w.message), re.IGNORECASE) for w in complaints):
        raise Unusable("it is damaged or cut short")
    _refuse_a_hyperstack(str(getattr(image, "tag_v2", {}).get(_DESCRIPTION_TAG, "")))
    check_shape(count, image.height, image.width)
    for number in range(count):
        image.seek(number)
        if not getattr(image, "tag_v2", {}).get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_BIT:
            yield ImageOps.exif_transpose(image)


def _refuse_a_hyperstack(description: str) -> None:
    """ImageJ interleaves channels, slices and times as the pages of one file."""
    sizes = re.findall(r"^(?:channels|slices|frames)=(\d+)", description, re.MULTILINE)
    if description.startswith("ImageJ") and sum(int(size) > 1 for size in sizes) > 1:
        raise Unusable("it is an ImageJ hyperstack: save each channel and time as a stack")


def is_stack(data: bytes) -> bool:
    """Whether a picture file has several pages of one size."""
    remaining = pages(data)
    first, second = next(remaining), next(remaining, None)
    return second is not None and second.size == first.size


def grey(page: Image.Image) -> np.ndarray:
    """A page's grey values as (rows, columns), at the file's bit depth."""
    if page.mode == "L" or page.mode.startswith(("I", "F")):
        return np.asarray(page)
    colour = page.convert("RGB")
    if np.ptp(np.asarray(colour)[::4, ::4], axis=2).mean() > _MAX_CHROMA:
        raise Unusable("it is in colour: a photograph, or a B-scan in false colour")
    return np.asarray(colour.convert("L"))
