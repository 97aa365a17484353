"""Checks on the pictures that a caller gives to a loaded model.

A network gives a confident answer to any numbers at all, so whatever could be misread is refused.
"""

import io
import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hpc_retina.errors import UserError

Picture = str | os.PathLike[str] | Image.Image | np.ndarray
"""A file's path, a PIL image, or a uint8 array: RGB (H, W, 3), RGBA (H, W, 4) or grey (H, W)."""
Batch = Sequence[np.ndarray] | np.ndarray

_MAX_BLUE_OVER_RED = 1.5
"""None of 4,440 real photographs is this blue. With red and blue swapped, most are."""
_UNIT_RANGE = (-0.5, 1.5)
"""Wide enough for noise or a gradient step on top of an image from 0 to 1."""


def as_file_content(picture: Image.Image | np.ndarray) -> bytes:
    """The picture as an uncompressed file, which can then be read exactly as a command reads it."""
    image = _upright(picture) if isinstance(picture, Image.Image) else _from_array(picture)
    if not image.width * image.height:
        raise UserError("The picture is empty.")
    buffer = io.BytesIO()
    image.save(buffer, "TIFF", compression="raw")
    return buffer.getvalue()


def _upright(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise UserError("The picture holds floats, whose range is unknown. Give one of mode RGB.")
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError) as error:  # Pillow reads the pixels only now
        raise UserError(f"The picture cannot be read ({error}). Give its file's path.") from None
    if upright.mode.startswith("I"):  # more than 8 bits, which the reader scales
        return upright
    return upright.convert("RGBA" if upright.has_transparency_data else "RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    _require_uint8(array, "A picture must be a path, a PIL image or a uint8 array")
    if array.ndim == 4:
        raise UserError(f"This is a batch, of shape {array.shape}. Give one picture at a time.")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (3,), (4,)):
        is_channels_first = array.ndim == 3 and len(array) in (1, 3, 4)
        advice = " Put the channels last, with .transpose(1, 2, 0)." if is_channels_first else ""
        raise UserError(f"A picture has the shape (H, W, 3), not {array.shape}.{advice}")
    if array.ndim == 3 and array[..., 2].sum() > _MAX_BLUE_OVER_RED * array[..., 0].sum():
        raise UserError(
            "The picture is much more blue than red, so it is probably BGR, as OpenCV reads it.\n"
            "Give picture[..., ::-1]. If it really is blue, give Image.fromarray(picture)."
        )
    return Image.fromarray(array)


def _require_uint8(array: object, rule: str) -> None:
    if isinstance(array, Tensor):
        raise UserError(f"{rule}, not a tensor. Put its channels last, and call .numpy().")
    if not isinstance(array, np.ndarray):
        raise UserError(f"{rule}, not {type(array).__name__}.")
    if array.dtype != np.uint8:
        raise UserError(
            f"A picture must be uint8, from 0 to 255, and this one is {array.dtype}.\n"
            "Scale it to that range, and convert it with .astype('uint8')."
        )


def require_set_images(images: Batch, fields: Batch | None, for_cameras: str) -> None:
    """Refuse all but images as a set holds them. `for_cameras` is the call that takes any other."""
    advice = f"For a camera's photograph, call {for_cameras}."
    if not isinstance(images, list | tuple | np.ndarray) or not len(images):
        raise UserError(f"Give one or more of a set's images, as uint8 arrays.\n{advice}")
    for image in images:
        _require_uint8(image, "A set's image must be a uint8 array")
        if not image.size or image.shape != (len(image), len(image), 3):
            raise UserError(
                f"Each of a set's images has the shape (S, S, 3), not {image.shape}.\n{advice}"
            )
    if fields is None:
        return
    shapes = [f.shape for f in fields if isinstance(f, np.ndarray) and f.dtype == bool]
    if shapes != [image.shape[:2] for image in images]:
        raise UserError("Give a field of view for each image, as a bool (S, S) array.")


def require_unit_images(images: Tensor, for_cameras: str) -> None:
    """Refuse all but what a network takes: float (N, 3, H, W) from 0 to 1."""
    if torch.compiler.is_compiling():
        return
    if not isinstance(images, Tensor):
        fault = f"not {type(images).__name__}"
    elif images.ndim != 4 or images.shape[1] != 3 or not images.numel():
        fault = f"and these have the shape {tuple(images.shape)}"
    elif not images.is_floating_point():
        fault = f"and these are {images.dtype}"
    else:
        low, high = map(float, images.detach().aminmax())
        if _UNIT_RANGE[0] <= low and high <= _UNIT_RANGE[1]:
            return
        fault = f"and these run from {low:.3g} to {high:.3g}"
    raise UserError(
        f"The network takes a float tensor (N, 3, S, S) from 0 to 1, {fault}.\n"
        f"For a path, a PIL image or a uint8 array, call {for_cameras}."
    )
