import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage
from support import encoded, eye, json_of, write_eyes, write_files

from hpc_retina import UserError, ingest
from hpc_retina.config.masks import kind_by_name, mask_kinds
from hpc_retina.ingest.fundus.decoding import decode_mask
from hpc_retina.store.resampling import resize_mask
from hpc_retina.store.sets import ImageSet


def disc_and_cup(outside, rim, cup, mode="L"):
    picture = Image.new(mode, eye().size, outside)
    ImageDraw.Draw(picture).circle((50, 52), 16, rim)
    ImageDraw.Draw(picture).circle((50, 52), 8, cup)
    return picture


def ingested(folder, masks, files, size=96):
    write_files(write_eyes(folder / "in", "photos/a.png", "photos/b.png"), files)
    recipe = write_files(folder, {"r.toml": f'images = "photos/*"\n[masks]\n{masks}'}) / "r.toml"
    return ImageSet(ingest(folder / "in", dataset=recipe, size=size, out=folder / "set"))


def test_a_mask_on_white_is_refused_until_its_values_are_stated(tmp_path):
    files = {"masks/a.bmp": encoded(disc_and_cup(255, 128, 0), "BMP")}
    with pytest.raises(UserError, match=r"fills 9\d% of the field"):
        ingested(tmp_path, 'optic_disc = "masks/{stem}"', files)
    masks = """optic_disc = { file = "masks/{stem}", values = [0, 128] }
               optic_cup = { file = "masks/{stem}", values = 0 }"""
    images = ingested(tmp_path, masks, files)
    areas = [images.annotation(name, 0).sum() for name in ("optic_disc", "optic_cup")]
    assert areas == pytest.approx([np.pi * 16.5**2, np.pi * 8.5**2], rel=0.1)
    with pytest.raises(UserError, match="made in another way"):
        ingested(tmp_path, masks.replace("values = 0", "values = 128"), files)


def test_values_may_be_colours_or_palette_indices_and_survive_jpeg():
    cup = np.asarray(disc_and_cup(0, 0, 1)) > 0
    coloured = disc_and_cup("black", "red", "blue", "RGB")
    indexed = disc_and_cup(0, 1, 2, "P")
    indexed.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    assert (decode_mask(encoded(coloured), [(0, 0, 255)]) == cup).all()
    assert (decode_mask(encoded(disc_and_cup(3, 3, 252), "GIF")) == cup).all()
    assert (decode_mask(encoded(indexed), [2]) == cup).all()
    assert (decode_mask(encoded(disc_and_cup(255, 128, 0), "JPEG"), [0]) != cup).sum() < 12


def test_a_recipe_states_kinds_and_what_a_missing_file_means(tmp_path):
    spot = Image.new("1", eye().size)
    spot.putpixel((60, 50), 1)
    masks = """spots = { file = "{stem}_s", kind = "lesion", missing = "empty" }
               optic_disk = "{stem}_d" """
    files = {"a_s.png": encoded(spot), "a_d.png": encoded(disc_and_cup(0, 255, 255))}
    images = ingested(tmp_path, masks, files, size=16)
    assert mask_kinds(json_of(images.path / "set.json")) == {
        "spots": "lesion",
        "optic_disk": "disc",
    }
    assert images.table[["has_spots", "has_optic_disk"]].to_numpy().tolist() == [[1, 1], [1, 0]]
    assert [images.annotation("spots", at).sum() for at in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("soft_exudates", "lesion"),
        ("second_vessels", "vessels"),
        ("fovea", "other"),
        ("fov", "field"),
    ],
)
def test_a_usual_name_implies_the_kind(name, kind):
    assert kind_by_name(name) == kind


@given(st.integers(0, 1000), st.integers(16, 127))
def test_every_lesion_survives_reduction_and_none_is_invented(seed, size):
    specks = np.random.default_rng(seed).random((256, 256)) < 0.0005
    mask = ndimage.binary_dilation(specks, iterations=seed % 3) if seed % 3 else specks
    small = resize_mask(mask, size, "lesion")
    centres = ((np.argwhere(specks) + 0.5) * size / 256).astype(int)
    assert ndimage.distance_transform_edt(~small)[tuple(centres.T)].max() < 2.3
    assert ndimage.label(small, np.ones((3, 3)))[1] <= specks.sum()
