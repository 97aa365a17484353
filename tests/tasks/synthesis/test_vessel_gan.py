import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support import images_of, json_of, table_of, training_data

from hpc_retina import UserError, generate, ingest, load_model, train
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.synthesis.vessel_gan import traced_eyes
from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    LESIONS,
    Piece,
    Variable,
    disc_centre,
    places_of,
)
from hpc_retina.tasks.synthesis.vessel_gan.description import describe
from hpc_retina.tasks.synthesis.vessel_gan.drawing import Window, draw
from hpc_retina.tasks.synthesis.vessel_gan.histograms import Histograms
from hpc_retina.tasks.synthesis.vessel_gan.method import VesselGan
from hpc_retina.tasks.synthesis.vessel_gan.pieces import next_pieces
from hpc_retina.training.method import Sampler
from hpc_retina.training.presets import resolve_config


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def masks_of(eye):
    return {"vessels": eye.vessels, "optic_disc": eye.optic_disc}


@pytest.fixture(scope="module")
def left_eye():
    return phantom(3, 512, "left")


@pytest.fixture(scope="module")
def traced(left_eye):
    return describe(left_eye.image, left_eye.fov, masks_of(left_eye))


@pytest.fixture(scope="module")
def graded(trained):
    return trained("vessel-gan", condition="dr_grade")


def test_a_traced_eye_is_drawn_as_its_masks_were(left_eye, traced):
    drawn = draw(traced.as_photographed(), Window.whole(512)).masks
    assert dice(drawn["vessels"], left_eye.vessels) > 0.8
    assert dice(drawn["optic_disc"], left_eye.optic_disc) > 0.97


def test_a_right_eye_is_traced_as_its_mirror_image(left_eye, traced):
    masks = {name: mask[:, ::-1] for name, mask in masks_of(left_eye).items()}
    right = describe(left_eye.image[:, ::-1], left_eye.fov, masks)
    assert right.mirrored and not traced.mirrored
    np.testing.assert_allclose(right.tree, traced.tree, atol=1e-6)


def test_growing_by_the_traced_decisions_gives_the_traced_vessels(traced):
    going_on = np.flatnonzero(traced.tree[:, Piece.REMAINING] > 0)
    grown = next_pieces(traced.tree[going_on], traced.decisions[going_on])
    assert np.abs(places_of(grown) - places_of(traced.tree[going_on + 1])).mean() < 1e-3


@given(top=st.integers(0, 96), left=st.integers(0, 96))
def test_a_patch_is_drawn_as_that_part_of_the_whole_eye(traced, top, left):
    window = Window(128, top, left, 32)
    whole = draw(traced, Window.whole(128)).sharp
    np.testing.assert_allclose(draw(traced, window).sharp, window.crop(whole), atol=1e-3)


def test_histograms_learn_how_one_variable_depends_on_another():
    torch.manual_seed(0)
    model = Histograms({"a": Variable(0, 1, 8), "b": Variable(0, 1, 8)}, 1, 16)
    optimizer, context = torch.optim.Adam(model.parameters(), 0.05), torch.zeros(256, 1)
    for _ in range(150):
        a = torch.rand(256)
        optimizer.zero_grad()
        model.surprise(context, torch.stack([a, 1 - a], 1)).mean().backward()
        optimizer.step()
    uniform = np.random.default_rng(0).random((256, 2))
    a, b = model.requires_grad_(False).sample(context, uniform).T
    assert np.corrcoef(a, b)[0, 1] < -0.9 and abs(a.mean() - 0.5) < 0.06


def test_a_set_holds_masks_and_sides_whatever_its_shards(graded, tmp_path):
    whole, parts = (
        generate(graded, count=10, mix="equal", shard_size=size, out=tmp_path / str(size))
        for size in (10, 3)
    )
    assert np.abs(images_of(whole) - images_of(parts)).max() <= 1
    table, images = table_of(whole), ImageSet(parts)
    samples = load_model(graded).sample(range(10), classes=table["dr_grade"], with_labels=True)
    assert set(images.annotations) == {"vessels", "optic_disc", *LESIONS}
    assert set(table["laterality"]) == {"left", "right"}
    for at, side in enumerate(table["laterality"]):
        for name in images.annotations:
            assert (images.annotation(name, at) == samples.masks[name][at]).all()
        if (disc := samples.masks["optic_disc"][at]).any():
            assert (ndimage.center_of_mass(disc)[1] < 48) == (side == "left")


def test_lesions_fit_the_grade(graded):
    model = load_model(graded)
    healthy, diseased = (
        model.sample(range(8), classes=grade, with_labels=True).masks for grade in (0, 2)
    )
    assert not any(healthy[name].any() for name in LESIONS)
    assert any(diseased[name].any() for name in LESIONS)


def test_given_masks_are_painted(trained, left_eye):
    masks = {name: np.stack([mask, mask[:, ::-1]]) for name, mask in masks_of(left_eye).items()}
    model = load_model(trained("vessel-gan"))
    samples = model.sample(range(2), masks=masks, with_labels=True)
    assert samples.laterality == ["left", "right"]
    for name, planes in masks.items():
        reduced = ndimage.zoom(ndimage.uniform_filter(1.0 * planes, (1, 5, 5)), (1, 3 / 16, 3 / 16))
        assert dice(samples.masks[name], reduced > 0.5) > 0.65
    with pytest.raises(UserError, match="must be a bool array"):
        model.sample(range(3), masks=masks)
    with pytest.raises(UserError, match="leaves the optic disc"):
        model.sample(range(2), masks=masks | {"vessels": np.zeros((2, 64, 64), bool)})


def test_no_eye_is_stored_in_the_model(trained, anatomical):
    """Every tensor is a learnt weight, and an untrained model is the same for any eyes."""
    model = load_model(trained("vessel-gan"))
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()
    untrained = []
    for eyes in (3, 9):
        config = resolve_config("vessel-gan", "smoke", None, {"eyes": eyes})
        torch.manual_seed(0)
        untrained.append(VesselGan(config, training_data("vessel-gan", config, anatomical)).model)
    torch.testing.assert_close(*(each.state_dict() for each in untrained), rtol=0, atol=0)


def test_traced_eyes_are_kept_across_restarts(anatomical, tmp_path, monkeypatch):
    options = {"data": anatomical, "preset": "smoke", "out": tmp_path}
    train("vessel-gan", images=8, **options)
    assert list(tmp_path.glob("patient_data/prepared/traced-*"))
    monkeypatch.setattr(traced_eyes, "describe", None)
    train("vessel-gan", images=16, **options)
    assert json_of(tmp_path / "run.json")["images_seen"] == 16


def test_a_step_has_the_same_shapes_at_any_size(anatomical):
    shapes = []
    for size in (64, 96):
        config = resolve_config("vessel-gan", "smoke", None, {"size": size})
        method = VesselGan(config, training_data("vessel-gan", config, anatomical))
        shapes.append({k: v.shape for k, v in method.batch(Sampler(0, range(2))).items()})
    assert shapes[0] == shapes[1]


def test_missing_masks_come_from_the_segmenters(real_data, tmp_path):
    files = sorted(real_data.glob("drive/training/images/*"))[:4]
    data = ingest(files, size=256, out=tmp_path / "set")
    config = resolve_config("vessel-gan", "smoke", None, {})
    eyes = VesselGan(config, training_data("vessel-gan", config, data)).eyes
    assert len(eyes.usable)
    assert all(-0.45 < disc_centre(eyes[row].traits).real < -0.15 for row in eyes.usable)


def test_small_images_are_refused(data, tmp_path):
    with pytest.raises(UserError, match="made for 256 or 512"):
        train("vessel-gan", data=data, preset="smoke", out=tmp_path)
