"""The scores of a segmentation, against scikit-learn and known cases."""

import math

import numpy as np
import pytest
from sklearn import metrics

from hpc_retina.metrics import segmentation


@pytest.mark.parametrize("seed", range(3))
def test_pooled_scores_equal_those_of_the_pixels_in_the_fields(seed):
    rng = np.random.default_rng(seed)
    drawn, fields = rng.random((3, 20, 20)) < 0.2, rng.random((3, 20, 20)) < 0.8
    predicted = rng.normal(90 + 70 * drawn, 50).clip(0, 255).astype(np.uint8)
    counts = sum(map(segmentation.level_counts, predicted, drawn, fields))
    truth, scores = drawn[fields], predicted[fields]
    assert segmentation.pooled_overlap(counts) | segmentation.pooled_ranking(
        counts
    ) == pytest.approx(
        {
            "dice": metrics.f1_score(truth, scores >= 128),
            "sensitivity": metrics.recall_score(truth, scores >= 128),
            "precision": metrics.precision_score(truth, scores >= 128),
            "auroc": metrics.roc_auc_score(truth, scores),
            "aupr": metrics.average_precision_score(truth, scores),
        }
    )


def test_centreline_dice_weighs_a_thin_vessel_like_a_thick_one():
    thick, nothing = np.zeros((2, 60, 400), bool)
    thick[10:19] = True
    both = thick.copy()
    both[40] = True
    assert segmentation.dice(thick, both) == pytest.approx(18 / 19)
    assert segmentation.centreline_dice(thick, both) == pytest.approx(2 / 3, abs=0.01)
    for score in (segmentation.dice, segmentation.centreline_dice):
        assert (score(both, both), score(both, nothing)) == (1, 0)
        assert math.isnan(score(nothing, nothing))
