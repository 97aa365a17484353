"""A loaded model gives what the commands give, and refuses what it could misread."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps
from support import eye

from hpc_retina import UserError, enhance, grade, load_model, segment
from hpc_retina.phantoms.fundus import phantom

CALLS = {"builtin:quality": "grade", "builtin:enhancer": "enhance", "builtin:vessels": "segment"}
RGB = np.array(eye(0, 128))


def with_a_name():
    image = Image.fromarray(phantom(3, 256, "left").image).crop((0, 35, 256, 221))
    ImageDraw.Draw(image).text((80, 2), "SMITH 29.05.2006", "lime")
    return image


def half_transparent():
    pixels = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    pixels[:, :60, 3] = 90
    return Image.fromarray(pixels)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """By file name, the ways in which a caller may hold that file's picture."""
    folder, turned = tmp_path_factory.mktemp("forms"), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    with_a_name().save(folder / "named.png")
    half_transparent().save(folder / "rgba.png")
    Image.fromarray(RGB[..., 1]).save(folder / "grey.png")
    Image.fromarray(RGB[..., 1].astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(RGB).transpose(Image.ROTATE_90).save(folder / "turned.png", exif=turned)
    arrays = {
        "named.png": [np.array(with_a_name())],
        "rgba.png": [np.array(half_transparent())],
        "grey.png": [RGB[..., 1], RGB[..., 1:2]],
        "turned.png": [RGB],
    }
    return {
        path: [str(path), Image.open(path).copy(), *arrays.get(path.name, ())]
        for path in folder.iterdir()
    }


def upright(path):
    return np.array(ImageOps.exif_transpose(Image.open(path)))


def test_grade_equals_the_command(forms, tmp_path):
    out = grade("builtin:quality", files=list(forms), out=tmp_path)
    table = pd.read_csv(out / "grades.csv", index_col="source")
    model = load_model("builtin:quality")
    for path, pictures in forms.items():
        expected = {name: table.loc[path.name, f"p_{name}"] for name in model.class_names}
        for picture in pictures:
            assert model.grade(picture) == pytest.approx(expected, abs=1e-5), path.name


def test_enhance_equals_the_command(forms, tmp_path):
    out = enhance("builtin:enhancer", files=list(forms), out=tmp_path)
    model = load_model("builtin:enhancer")
    for path, pictures in forms.items():
        for picture in pictures:
            assert np.array_equal(model.enhance(picture), upright(out / path.name)), path.name


def test_segment_equals_the_command(forms, tmp_path):
    out = segment("builtin:vessels", files=list(forms), out=tmp_path)
    model = load_model("builtin:vessels")
    for path, pictures in forms.items():
        expected = upright(out / "vessels" / path.name) > 0
        assert expected.any()
        for picture in pictures:
            assert np.array_equal(model.segment(picture)["vessels"], expected), path.name


@pytest.fixture(scope="module")
def calls():
    return [getattr(load_model(run), call) for run, call in CALLS.items()]


WRONG = {
    "floats to 255": (RGB.astype(np.float32), "must be uint8"),
    "floats to 1": (RGB / 255, "must be uint8"),
    "floats to 1, cast": ((RGB / 255).astype(np.uint8), "no retina"),
    "a PIL image of floats": (Image.fromarray(RGB[..., 1].astype(np.float32)), "floats"),
    "16 bits": (RGB.astype(np.uint16), "must be uint8"),
    "a mask": (RGB[..., 0] > 9, "must be uint8"),
    "channels first": (RGB.transpose(2, 0, 1), "channels last"),
    "one channel first": (RGB[None, ..., 1], "channels last"),
    "two channels": (RGB[..., :2], "has the shape"),
    "BGR": (RGB[..., ::-1], "OpenCV"),
    "a batch": (RGB[None], "one picture at a time"),
    "a list": ([RGB], "not list"),
    "a tensor": (torch.from_numpy(RGB), "not a tensor"),
    "an item of a set": ({"image": RGB}, "not dict"),
    "nothing": (None, "not NoneType"),
    "empty": (RGB[:0], "empty"),
    "tiny": (RGB[60:68, 60:68], "only 8 x 8 px"),
    "blank": (np.zeros_like(RGB), "no retina"),
    "no file": ("absent.png", "not a file"),
    "no picture": (__file__, "not an image"),
}


@pytest.mark.parametrize(("picture", "cause"), WRONG.values(), ids=WRONG)
def test_a_wrong_picture_is_refused_by_every_model(calls, picture, cause):
    for call in calls:
        with pytest.raises(UserError, match=cause):
            call(picture)


def test_a_photograph_too_small_for_the_command_is_too_small_for_the_model():
    with pytest.raises(UserError, match=r"only 4\d px wide"):
        load_model("builtin:quality").grade(eye(0, 48))


@pytest.mark.parametrize("run", ["builtin:quality", "builtin:enhancer"])
def test_a_network_takes_only_floats_from_0_to_1(run):
    model = load_model(run)
    pixels = torch.from_numpy(phantom(0, model.size, "left").image).permute(2, 0, 1)[None]
    masks = [(pixels[:, :1] > 0).float()] if run == "builtin:enhancer" else []
    assert model(pixels / 255, *masks).isfinite().all()
    for wrong, cause in (
        (pixels.float(), "run from 0 to"),
        (pixels / 127.5 - 1, "run from -1 to"),
        (pixels, "torch.uint8"),
        (pixels[0] / 255, "have the shape"),
        (pixels.permute(0, 2, 3, 1) / 255, "have the shape"),
        (pixels.numpy() / 255, "not ndarray"),
    ):
        with pytest.raises(UserError, match=cause):
            model(wrong, *masks)


def test_the_calls_for_batches_take_only_images_as_a_set_holds_them():
    square = phantom(0, 64, "left")
    images, fields = square.image[None], square.fov[None]
    for call in (
        load_model("builtin:quality").probabilities,
        load_model("builtin:vessels").predict,
    ):
        for wrong, cause in (
            ((images.astype(float), fields), "must be uint8"),
            ((images.transpose(0, 3, 1, 2), fields), "has the shape"),
            ((images[0], fields[0]), "has the shape"),
            ((images[:0], fields[:0]), "one or more"),
            ((torch.from_numpy(images), fields), "uint8 arrays"),
            ((images, fields.astype(np.uint8) * 255), "bool"),
        ):
            with pytest.raises(UserError, match=cause):
                call(*wrong)
