"""Every measure has a meaning. A report that lacks one also fails whichever test makes it."""

import numpy as np
import pytest

from hpc_retina.config.meanings import Meaning, meaning_of
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.registry import BUILT_IN_METHODS, method_spec
from hpc_retina.report.page import _by_meaning
from hpc_retina.store.runs import read_metrics
from hpc_retina.tasks.enhancement import meanings as enhancement
from hpc_retina.tasks.grading import meanings as grading
from hpc_retina.tasks.oct_thickness import agreement, measurement
from hpc_retina.tasks.oct_thickness import meanings as thickness
from hpc_retina.tasks.segmentation import meanings as segmentation
from hpc_retina.tasks.segmentation.image_measures import measure_masks
from hpc_retina.tasks.synthesis import meanings as synthesis
from hpc_retina.training.report import training_meanings


def unexplained(names, meanings):
    return [name for name in names if not meaning_of(meanings, name)]


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_all_that_a_method_logs_or_can_be_tuned_for_is_explained(method, trained):
    run, meanings = trained(method), training_meanings(method)
    logged = {name.removeprefix("val_") for record in read_metrics(run) for name in record}
    names = logged - {"images_seen"} | method_spec(method).objectives.keys()
    assert not unexplained(names, meanings)
    assert meanings["images_per_second"].yardstick in (run / "report.html").read_text()


def test_every_measure_of_masks_and_of_layers_is_explained():
    eye = phantom(0, 64, "left")
    disc = np.hypot(*(np.indices(eye.fov.shape) - 20)) < 5
    masks = {"arteries": eye.vessels, "veins": eye.vessels, "spots": eye.lesions, "disc": disc}
    kinds = {"arteries": "vessels", "veins": "vessels", "spots": "lesion", "disc": "disc"}
    columns = measure_masks(masks, kinds, eye.fov).values
    assert unexplained(columns, segmentation.IMAGE_MEASURES) == ["eye_side"]  # which is no number
    assert not unexplained(measurement.SECTORS, thickness.THICKNESS)
    assert not unexplained(agreement.ERRORS, thickness.ERRORS)


def test_each_meaning_has_a_short_sentence_and_a_yardstick():
    declared = [
        *map(training_meanings, BUILT_IN_METHODS),
        synthesis.ASSESSMENT,
        enhancement.ASSESSMENT,
        grading.SCORES,
        segmentation.SCORES,
        segmentation.IMAGE_MEASURES,
        thickness.THICKNESS,
        thickness.ERRORS,
    ]
    for meanings in declared:
        for name, meaning in meanings.items():
            assert meaning.text.endswith(".") and meaning.yardstick.endswith("."), name
            assert len(str(meaning)) < 240, name


def test_a_name_wins_over_a_pattern():
    general, special = Meaning("Any.", "Low."), Meaning("This.", "High.")
    meanings = {"dice_*": general, "dice_loss": special}
    assert meaning_of(meanings, "dice_loss") is special
    assert meaning_of(meanings, "dice_vessels") is general
    assert meaning_of(meanings, "aupr") is None


def test_a_missing_meaning_is_a_warning_that_the_tests_turn_into_an_error():
    with pytest.raises(UserWarning, match="the measure novelty"):
        _by_meaning(["kid", "novelty"], synthesis.ASSESSMENT)
