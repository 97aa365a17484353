import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from support import json_of, training_data

import hpc_retina
from hpc_retina import UserError
from hpc_retina.metrics.segmentation import as_mask, dice
from hpc_retina.store.sets import ImageSet
from hpc_retina.tasks.segmentation.method import SegmenterMethod, best_level, dice_at_each_level
from hpc_retina.tasks.segmentation.model import (
    local_contrast,
    one_convex_region,
    to_levels,
    without_rim_lines,
)
from hpc_retina.training.method import Sampler
from hpc_retina.training.presets import resolve_config
from hpc_retina.training.step import Step


def method_on(path, **flags):
    config = resolve_config("segmenter", "smoke", None, flags)
    torch.manual_seed(0)
    method = SegmenterMethod(config, training_data("segmenter", config, path))
    method.optimizers = method.make_optimizers()
    return method


def batch_of(method, positions=range(8)):
    arrays = method.batch(Sampler(0, positions))
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def step_of(micro_batch=None):
    generator = torch.Generator().manual_seed(0)
    return Step(0, 0.5, 8, slice(0, 8), micro_batch, generator, lambda _: None, False)


def gradients(method, batch, micro_batch=None):
    method.step(batch, step_of(micro_batch))
    return {name: weight.grad.clone() for name, weight in method.model.named_parameters()}


@pytest.fixture(scope="module")
def segmented(trained, marked, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmented")
    return ImageSet(hpc_retina.segment(trained("segmenter"), data=marked, out=out))


def test_it_learns_the_vessels_of_patients_that_it_has_not_seen(segmented):
    unseen = segmented.table[~segmented.table["seen_by_segmenter"]]
    assert set(unseen["split"]) == {"test"}
    predicted = np.stack([segmented.prediction("vessels", at) for at in unseen.index])
    drawn = np.stack([segmented.annotation("vessels", at) for at in unseen.index])
    assert dice(as_mask(predicted), drawn) > 0.5  # they are under a pixel wide


def test_a_segmented_set_keeps_all_that_its_source_held(segmented, marked):
    source = ImageSet(marked)
    assert segmented.table[source.table.columns].equals(source.table)
    assert np.array_equal(segmented.image(20), source.image(20))
    assert np.array_equal(segmented.annotation("lesions", 20), source.annotation("lesions", 20))
    assert not segmented.prediction("vessels", 20)[~source.mask(20)].any()


def test_the_saved_model_has_the_validation_dice_that_the_run_reports(segmented, trained):
    rows = segmented.table.index[segmented.table["split"] == "val"]
    predicted = np.stack([segmented.prediction("vessels", at) for at in rows])
    drawn = np.stack([segmented.annotation("vessels", at) for at in rows])
    reported = json_of(trained("segmenter") / "run.json")["validation"]
    assert dice(as_mask(predicted), drawn) == pytest.approx(reported["dice_vessels"], abs=1e-3)
    model = hpc_retina.load_model(trained("segmenter"))
    assert model.thresholds[model.masks.index("vessels")] == reported["threshold_vessels"]


def test_a_second_model_adds_its_masks_to_those_of_the_first(segmented, trained, marked, tmp_path):
    flags = {"masks": "lesions", "images": 8, "validations": 1, "threshold": 0.01}
    run = hpc_retina.train(
        "segmenter", data=marked, init=trained("segmenter"), out=tmp_path / "run", **flags
    )
    where = {"split": ["test"]}
    again = ImageSet(hpc_retina.segment(run, data=segmented.path, where=where, out=tmp_path / "b"))
    first = segmented.table.index[segmented.table["split"] == "test"][0]
    assert np.array_equal(again.prediction("vessels", 0), segmented.prediction("vessels", first))
    assert as_mask(again.prediction("lesions", 0))[again.mask(0)].mean() > 0.9
    rim = again.mask(0) & ~ndimage.binary_erosion(again.mask(0))
    assert not again.prediction("lesions", 0)[rim].any()


def test_files_give_the_masks_of_a_set_on_their_own_grid(segmented, trained, marked, tmp_path):
    source = marked.parent / "phantom000_left.png"
    out = hpc_retina.segment(trained("segmenter"), files=source, out=tmp_path)
    written = np.asarray(Image.open(out / "vessels" / source.name))
    assert (written.shape, set(written.ravel())) == ((104, 104), {0, 255})
    assert dice(written[4:-4, 4:-4] > 0, as_mask(segmented.prediction("vessels", 0))) > 0.85


def test_a_prediction_depends_neither_on_the_batch_nor_much_on_the_stored_size(trained, marked):
    model, source = hpc_retina.load_model(trained("segmenter")), ImageSet(marked)
    images, fields = (np.stack([read(0), read(1)]) for read in (source.image, source.mask))
    together = model.predict(images, fields)["vessels"][1]
    alone = model.predict(images[1:], fields[1:])["vessels"][0]
    assert np.abs(together.astype(int) - alone).max() <= 1
    doubled = [planes[1:].repeat(2, axis=1).repeat(2, axis=2) for planes in (images, fields)]
    large = model.predict(*doubled)["vessels"][0].reshape(96, 2, 96, 2).mean((1, 3))
    assert dice(large >= 128, as_mask(alone)) > 0.85


def test_with_flips_a_mirrored_photograph_gives_the_mirrored_mask(trained, marked):
    model, source = hpc_retina.load_model(trained("segmenter")), ImageSet(marked)
    model.flips = True
    image, field = source.image(0)[None], source.mask(0)[None]
    plain = model.predict(image, field)["vessels"]
    mirrored = model.predict(image[:, :, ::-1], field[:, :, ::-1])["vessels"]
    assert np.abs(plain.astype(int) - mirrored[:, :, ::-1]).max() <= 1


def test_a_mask_that_was_not_drawn_teaches_nothing(marked):
    method = method_on(marked, masks=["vessels", "lesions"])
    batch = batch_of(method)
    batch["drawn"][:, 1] = False
    vessels, lesions = gradients(method, batch)["network.head.weight"].chunk(2)
    assert vessels.any()
    assert not lesions.any()


def test_photographs_without_any_of_the_masks_are_left_out(marked, data):
    config = resolve_config("segmenter", "smoke", None, {})
    both, _ = SegmenterMethod.select_data(config, [ImageSet(data), ImageSet(marked)])
    assert set(SegmenterMethod(config, both).reader.dataset.table["input"]) == {2}


def test_predictions_are_labels_only_where_no_mask_was_drawn(trained, segmented, data, tmp_path):
    unlabelled = ImageSet(hpc_retina.segment(trained("segmenter"), data=data, out=tmp_path))
    config = resolve_config("segmenter", "smoke", None, {"masks": "predicted_vessels"})
    both, _ = SegmenterMethod.select_data(config, [unlabelled, segmented])
    method = SegmenterMethod(config, both)
    assert (method.model.masks, set(method.val.table["input"])) == (["vessels"], {2})
    last = len(both.train) - 1
    masks, present = both.train.annotations("predicted_vessels", [0, last])
    assert present.all()
    first_position = both.train.places[0, 1]
    assert np.array_equal(masks[0, 0], as_mask(unlabelled.prediction("vessels", first_position)))
    assert np.array_equal(masks[1], both.train.annotations("vessels", [last])[0][0])


def test_micro_batches_give_the_gradient_of_the_whole_batchs_dice(marked):
    method = method_on(marked, cross_entropy_weight=0).eval()
    batch = batch_of(method)
    patches, field, targets = method._augmented(batch, step_of())
    predicted, drawn = method.model(patches).sigmoid() * field, targets * field
    overlap, total = 2 * predicted * drawn, predicted**2 + drawn**2
    loss = 1 - ((overlap.sum((0, 2, 3)) + 24) / (total.sum((0, 2, 3)) + 24)).mean()
    (expected,) = torch.autograd.grad(loss, method.model.network.head.weight)
    actual = gradients(method, batch, micro_batch=3)["network.head.weight"]
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-3)


def test_patches_depend_only_on_their_position(marked):
    whole = batch_of(method_on(marked), range(250, 266))
    part = batch_of(method_on(marked), range(260, 264))
    assert all(torch.equal(whole[name][10:14], part[name]) for name in whole)


def test_distractors_leave_the_vessels_darker_than_their_surroundings(marked):
    method = method_on(marked, masks="vessels", distractors=True, augmentation=1, mask_gain=1.6)
    patches, field, targets = method._augmented(batch_of(method), step_of())
    green = patches[:, 1:2]
    assert green[targets > 0.7].mean() < green[(targets == 0) & (field == 1)].mean() - 0.3


def test_exposure_and_colour_balance_cancel(marked):
    source = ImageSet(marked)
    image = torch.from_numpy(source.image(0)).permute(2, 0, 1)[None]
    field = torch.from_numpy(source.mask(0))[None, None]
    darker = (image * torch.tensor([0.5, 0.7, 0.9]).view(3, 1, 1)).round().byte()
    assert (local_contrast(image, field) - local_contrast(darker, field)).abs().mean() < 0.05
    assert not local_contrast(image, field & False).any()


@given(st.floats(0.01, 0.99))
def test_the_threshold_moves_to_128_and_the_order_stays(threshold):
    probabilities = torch.linspace(0, 1, 400).view(1, 20, 20)
    levels = to_levels(probabilities, threshold, np.ones((1, 20, 20), bool)).ravel()
    clear = (probabilities.ravel() - threshold).abs() > 1e-5
    assert np.array_equal(as_mask(levels)[clear], (probabilities.ravel() > threshold)[clear])
    assert (np.diff(levels.astype(int)) >= 0).all()


def test_the_best_level_separates_the_classes_and_stays_near_one_half():
    counts = np.zeros((2, 256), int)
    counts[0, 20], counts[1, 60] = 1000, 100
    assert dice_at_each_level(counts)[[20, 21, 60, 61]] == pytest.approx([1 / 6, 1, 1, 0])
    assert best_level(dice_at_each_level(counts)) == 60


def test_an_eye_gets_one_whole_disc():
    levels = np.zeros((20, 20), np.uint8)
    levels[:8, :8], levels[12:18, 12:18] = 135, 250  # a wide faint glare, and the disc
    disc = levels == 250
    levels[12:16, 14] = 0  # a vessel
    assert np.array_equal(as_mask(one_convex_region(levels)), disc)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"masks": "vessel"}, "No train image has the mask vessel.*vessels"),
        ({"distractors": True}, "only for vessels"),
        ({"min_zoom": 2}, "must not be above --max-zoom"),
    ],
)
def test_wrong_settings_are_refused_with_their_cause(flags, message, marked, tmp_path):
    with pytest.raises(UserError, match=message):
        hpc_retina.train("segmenter", data=marked, preset="smoke", out=tmp_path, **flags)


def test_a_set_without_masks_is_pointed_to_the_built_in_models(data, tmp_path):
    with pytest.raises(UserError, match="builtin:vessels"):
        hpc_retina.train("segmenter", data=data, preset="smoke", out=tmp_path)


def test_a_model_of_photographs_refuses_oct_scans(trained, scans, tmp_path):
    with pytest.raises(UserError, match="needs one from `train layers`"):
        hpc_retina.segment(trained("segmenter"), data=scans, out=tmp_path)


def test_a_line_along_the_rim_is_no_vessel_but_a_vessel_may_reach_the_rim():
    interior, levels = np.zeros((200, 200), bool), np.zeros((200, 200), np.uint8)
    interior[3:] = True
    levels[1], levels[:50, 100] = 255, 255
    kept = without_rim_lines(levels, interior)
    assert kept[:50, 100].all() and not kept[1, :90].any()
