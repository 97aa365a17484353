"""What holds for an enhancer's output whatever its weights are."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

from hpc_retina import UserError, enhance, load_model
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.enhancement import inference
from hpc_retina.tasks.enhancement.degradation import degrade_photograph
from hpc_retina.tasks.enhancement.inference import as_batch, enhance_batch, enhance_photograph
from hpc_retina.tasks.enhancement.networks import Enhancer, ResidualEnhancer
from hpc_retina.tasks.enhancement.preservation import Lesions
from hpc_retina.tasks.enhancement.relighting import RelightingEnhancer, RestoringEnhancer
from hpc_retina.tasks.enhancement.spots import MIN_SPOT_AREA, new_spots, redder_places, spot_area
from hpc_retina.tasks.source_photograph import SourcePhotograph
from hpc_retina.training.devices import to_pictures

GENERATORS = ["restoring", "relighting"]


def generator(kind, seed=None):
    """Untrained, or with a seed, with random maps of light."""
    torch.manual_seed(seed or 0)
    if kind == "restoring":
        model = RestoringEnhancer(64, [4, 8], 1, 16, 8)
        head = model.network.local_head
    else:
        model = RelightingEnhancer(64, [4, 8], 1, True, 16, 8)
        head = model.network.head
    if seed is not None:
        torch.nn.init.normal_(head.weight, std=0.15)
    return model.eval()


class Reddener(Enhancer):
    """Stretches green far more than red, which turns a grey shadow into a red blot."""

    def __init__(self):
        super().__init__(64)
        self.gain = torch.nn.Parameter(torch.tensor([1.0, 5.0, 3.0])[:, None, None])

    def correction(self, images, mask):
        mean = (images * mask).sum((2, 3), True) / mask.sum((2, 3), True)
        offset = torch.tensor([0.6, 0.3, 0.15])[:, None, None] - self.gain * mean
        return self.gain.expand_as(images), offset.expand_as(images)


class Flattener(Reddener):
    """Brightens by an offset alone, which fades the optic disc into the red around it."""

    def __init__(self):
        super().__init__()
        self.gain.data.fill_(1)


@pytest.mark.parametrize("kind", GENERATORS)
def test_an_untrained_enhancer_returns_any_size_unchanged(kind):
    for size in (24, 48, 64, 333):
        eye = phantom(0, size, "left")
        enhanced, change = enhance_photograph(generator(kind), eye.image, eye.fov)
        assert (enhanced == eye.image).all()
        assert (change.grey_levels, change.note) == (0, "")


@pytest.mark.parametrize("kind", GENERATORS)
def test_strips_leave_no_seams_and_give_what_validation_saw(kind, monkeypatch):
    model, eye = generator(kind, 1), phantom(0, 64, "left")
    with torch.no_grad():
        whole = to_pictures(enhance_batch(model, *as_batch(eye.image, eye.fov)))[0]
    monkeypatch.setattr(inference, "_STRIP_PIXELS", 500)
    strips = enhance_photograph(model, eye.image, eye.fov)[0]
    assert np.abs(strips.astype(int) - whole).max() <= 1


def test_rows_that_share_a_correction_get_nearly_their_own(monkeypatch):
    model, eye = generator("restoring", 1), phantom(0, 256, "left")
    frame = np.array(Image.fromarray(eye.image).resize((2101, 2101), Image.Resampling.BICUBIC))
    frame = frame[100:-100]  # an odd number of lit rows, so the last strip ends below the frame
    shared = model.enhance(frame)
    monkeypatch.setattr(inference, "_STEPS_PER_KNOT", 100)
    own = model.enhance(frame).astype(np.int16)
    assert 0 < np.abs(own - shared).mean() < 0.1 * np.abs(own - frame).mean()


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("seed", range(2))
def test_lesions_finer_than_the_model_can_see_keep_their_contrast(kind, seed):
    eye = phantom(0, 768, "left")
    image, spots = eye.image // 2 + 40 * eye.fov[..., None].astype(np.uint8), np.zeros_like(eye.fov)
    spots[200:600:37, 200:600:37] = True
    image[spots] -= 20
    lesions = Lesions(spots, eye.fov)
    enhanced, change = enhance_photograph(generator(kind, seed), image, eye.fov)
    assert change.grey_levels > 1
    assert lesions.contrast(enhanced) / lesions.contrast(image) > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_grey_shadows_do_not_become_red_spots(seed, monkeypatch):
    eye = phantom(seed, 256, "left")
    dim = degrade_photograph(eye.image, eye.fov, "dim", "eye", seed)[0]

    def red_area():
        enhanced, mask = as_batch(enhance_photograph(Reddener(), dim, eye.fov)[0], eye.fov)
        return spot_area(new_spots(enhanced, [as_batch(dim, eye.fov)[0]], mask)["red"])

    assert red_area() < MIN_SPOT_AREA
    monkeypatch.setattr(Reddener, "safeguarded", False)
    assert red_area() > 10 * MIN_SPOT_AREA


@pytest.mark.parametrize("seed", range(3))
def test_no_place_of_a_dim_eye_ends_up_redder_than_it_was_in_good_light(seed):
    eye = phantom(seed, 256, "left")
    dim = degrade_photograph(eye.image, eye.fov, "dim", "eye", seed)[0]
    clean, mask = as_batch(eye.image, eye.fov)
    for model in (Reddener(), Flattener(), load_model("builtin:enhancer")):
        enhanced = as_batch(enhance_photograph(model, dim, eye.fov)[0], eye.fov)[0]
        assert spot_area(redder_places(enhanced, clean, mask)) < MIN_SPOT_AREA


def test_a_faint_pale_place_does_not_become_a_bright_spot(monkeypatch):
    eye = phantom(0, 256, "left")
    eye.image[150:162, 80:92] += 12

    def bright_area():
        enhanced, mask = as_batch(enhance_photograph(Reddener(), eye.image, eye.fov)[0], eye.fov)
        return spot_area(new_spots(enhanced, [as_batch(eye.image, eye.fov)[0]], mask)["bright"])

    assert bright_area() < MIN_SPOT_AREA
    monkeypatch.setattr(Reddener, "safeguarded", False)
    assert bright_area() > MIN_SPOT_AREA


@pytest.mark.parametrize("model", [Reddener(), *(generator(kind, 1) for kind in GENERATORS)])
@pytest.mark.parametrize("hue", [(1, 1, 1), (0, 1, 0)])
def test_a_monochrome_photograph_keeps_its_hue(model, hue):
    eye, hue = phantom(0, 300, "left"), np.array(hue, np.uint8)
    enhanced, change = enhance_photograph(model, eye.image[..., 1:2] * hue, eye.fov)
    assert (enhanced == enhanced[..., 1:2] * hue).all()
    assert change.grey_levels > 0.5


def test_a_black_region_stays_black():
    eye = phantom(0, 256, "left")
    eye.image[100:160, 100:160] = 2
    assert (enhance_photograph(Reddener(), eye.image, eye.fov)[0][110:150, 110:150] == 2).all()


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (3, 0), (3, 3), (25, 8), (83, 0), (255, 0)])
def test_a_frame_without_a_retina_passes_unchanged_with_a_note(level, noise):
    fov = phantom(0, 96, "left").fov
    frame = level + np.random.default_rng(0).integers(-noise, noise + 1, (96, 96, 3))
    frame = (frame * fov[..., None]).astype(np.uint8)
    enhanced, change = enhance_photograph(Reddener(), frame, fov)
    assert (enhanced == frame).all()
    assert (change.grey_levels, change.note) == (0, inference.NO_RETINA)


def test_strength_blends_towards_the_input():
    eye = phantom(0, 96, "left")
    none, half, full = (enhance_photograph(Reddener(), eye.image, eye.fov, s) for s in (0, 0.5, 1))
    assert (none[0] == eye.image).all()
    assert np.abs(half[0] - (eye.image / 2 + full[0] / 2)).max() <= 1
    assert half[1].grey_levels == pytest.approx(full[1].grey_levels / 2, rel=0.02)


def test_a_published_baseline_has_no_safeguards():
    torch.manual_seed(0)
    model, eye = ResidualEnhancer(64, [4, 4], 1, True), phantom(0, 64, "left")
    with torch.no_grad():
        published = to_pictures(model(*as_batch(eye.image, eye.fov)))[0]
    assert (
        np.abs(enhance_photograph(model, eye.image, eye.fov)[0].astype(int) - published).max() <= 1
    )


def test_a_frame_on_its_own_grid_is_enhanced_as_its_square_is():
    model, eye = generator("restoring", 1), phantom(0, 400, "left")
    frame = np.pad(eye.image[30:-30], ((0, 0), (90, 50), (0, 0)), constant_values=1)
    photo = SourcePhotograph.of(frame.copy())
    expected, expected_change = enhance_photograph(model, *photo.crop(400))
    change = inference.enhance_in_place(model, photo)
    assert (np.asarray(photo.image) == frame)[~photo.fov()].all()
    assert np.abs(photo.crop(400)[0].astype(int) - expected).mean() < 0.5
    assert change.grey_levels == pytest.approx(expected_change.grey_levels, rel=0.05)


def test_files_keep_their_size_and_say_that_they_are_enhanced(trained, tmp_path):
    (tmp_path / "in").mkdir()
    frame = Image.fromarray(np.pad(phantom(0, 120, "left").image, ((4, 4), (30, 20), (0, 0))))
    frame.save(tmp_path / "in/eye.jpg")
    frame.convert("L").save(tmp_path / "in/grey.png")
    out = enhance(trained("enhancer"), files=tmp_path / "in", out=tmp_path / "out")
    with Image.open(out / "eye.jpg") as eye, Image.open(out / "grey.png") as grey:
        assert eye.size == grey.size == frame.size
        assert "Enhanced" in eye.getexif()[ExifTags.Base.ImageDescription]
        assert "Enhanced" in grey.info["Description"]
        assert not np.ptp(np.asarray(grey.convert("RGB")), axis=2).any()
    assert (pd.read_csv(out / "images.csv")["enhancement_change"] > 0).all()


def test_the_python_call_gives_what_files_does_and_leaves_its_input_alone(tmp_path):
    eye = phantom(0, 120, "left")
    frame = np.pad(eye.image // 2, ((4, 4), (30, 20), (0, 0)))
    picture, model = Image.fromarray(frame), load_model("builtin:enhancer")
    picture.save(tmp_path / "eye.png")
    out = enhance("builtin:enhancer", files=tmp_path / "eye.png", out=tmp_path / "out")
    with Image.open(out / "eye.png") as file:
        written = np.array(file)
    assert (written != frame).any()
    for given in (tmp_path / "eye.png", picture, frame):
        assert (model.enhance(given) == written).all()
    assert (np.array(picture) == frame).all()
    assert (model.enhance(frame, strength=0) == frame).all()
    with pytest.raises(UserError, match="from 0 to 1"):
        model.enhance(frame, strength=50)
