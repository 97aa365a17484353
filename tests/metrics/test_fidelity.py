import sys

import numpy as np
import pytest
import pytorch_msssim
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from sklearn.metrics import accuracy_score, cohen_kappa_score, roc_auc_score

from hpc_retina.metrics.bootstrap import by_patient
from hpc_retina.metrics.classification import Agreement
from hpc_retina.metrics.fidelity import ms_ssim, psnr, ssim
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.enhancement.degradation import degrade_photograph
from hpc_retina.tasks.enhancement.preservation import Lesions, vessel_auroc


def pair(size, kind="standard"):
    eye = phantom(4, size, "left")
    images = eye.image, degrade_photograph(eye.image, eye.fov, kind, "a", 0)[0]
    return [torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in images]


@pytest.mark.parametrize(("size", "kind"), [(161, "blink"), (256, "standard"), (301, "cataract")])
def test_ms_ssim_agrees_with_an_independent_library(size, kind):
    a, b = pair(size, kind)
    assert ms_ssim(a, b).item() == pytest.approx(pytorch_msssim.ms_ssim(a, b, 1).item(), abs=1e-4)


def test_small_images_drop_scales_and_keep_the_exponents_sum():
    a, b = pair(128)
    weights = np.array([0.0448, 0.2856, 0.3001, 0.2363])
    weights *= 1.0001 / weights.sum()
    terms, window = [], pytorch_msssim.SSIM().win
    for weight in weights:
        whole, structure = sys.modules["pytorch_msssim.ssim"]._ssim(a, b, 1, window)
        terms.append((whole if weight == weights[-1] else structure) ** weight)
        a, b = (torch.nn.functional.avg_pool2d(image, 2) for image in (a, b))
    assert ms_ssim(*pair(128)).item() == pytest.approx(
        torch.cat(terms).prod(0).mean().item(), abs=1e-4
    )


def test_psnr_and_ssim_agree_with_scikit_image():
    a, b = pair(96)
    x, y = a[0].numpy(), b[0].numpy()
    assert psnr(a, b).item() == pytest.approx(peak_signal_noise_ratio(x, y, data_range=1), abs=1e-3)
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False}
    expected = structural_similarity(x, y, data_range=1, channel_axis=0, **gaussian)
    assert ssim(a, b).item() == pytest.approx(expected, abs=1e-4)


def test_the_black_corners_do_not_flatter_a_masked_score():
    mask = torch.zeros(1, 1, 32, 32)
    mask[..., :16] = 1
    images = torch.zeros(1, 3, 32, 32)
    assert psnr(images + 0.1 * mask, images, mask).item() == pytest.approx(20)


@given(st.integers(0, 1000), st.integers(3, 5))
def test_agreement_matches_scikit_learn_under_any_weights(seed, count):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(count), rng.integers(count, size=40)]
    odds = rng.integers(1, 4, (len(labels), count)) + np.eye(count)[labels]  # with ties
    odds /= odds.sum(axis=1, keepdims=True)
    weights, guesses = rng.integers(1, 4, len(labels)), odds.argmax(axis=1)
    weighted = {"sample_weight": weights}
    assert Agreement(labels.tolist(), odds, range(count)).scores(weights) == pytest.approx(
        {
            "accuracy": accuracy_score(labels, guesses, **weighted),
            "kappa": cohen_kappa_score(labels, guesses, **weighted),
            "quadratic_kappa": cohen_kappa_score(labels, guesses, weights="quadratic", **weighted),
            "auroc": roc_auc_score(labels, odds, multi_class="ovr", **weighted),
        }
    )


def test_a_missing_grade_keeps_its_place_and_an_unlearnt_one_is_an_error():
    labels, guesses = [0, 0, 2, 4, 4, 1], [0, 2, 2, 4, 0, 0]
    odds = np.eye(3)[np.array(guesses) // 2]
    scores = Agreement(labels, odds, [0, 2, 4]).scores(np.ones(6))
    expected = cohen_kappa_score(labels, guesses, labels=range(5), weights="quadratic")
    assert (scores["accuracy"], scores["quadratic_kappa"]) == pytest.approx((0.5, expected))


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    values = np.random.default_rng(0).standard_normal(200)

    def width(copies):
        repeated = np.repeat(values, copies)
        patients = np.repeat(np.arange(200), copies).astype(str)
        mean = by_patient(patients, lambda w: {"mean": np.average(repeated, weights=w)})["mean"]
        return mean["high"] - mean["low"]

    assert width(1) == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.1)
    assert width(4) == pytest.approx(width(1))


def test_contrast_is_each_lesion_against_its_own_ring():
    green, mask = np.full((40, 80), 50), np.zeros((40, 80), bool)
    green[:, 40:] = 150
    mask[10:30, 10:30] = mask[20, 60] = True
    green[mask] -= 20
    assert Lesions(mask, ~mask).contrast(np.dstack([green * 0, green, green * 0])) == -20


def test_blur_lowers_the_vessel_score_and_noise_has_none():
    eye = phantom(2, 256, "left")
    blurred = ndimage.gaussian_filter(eye.image, (4, 4, 0))
    noise = np.random.default_rng(0).integers(0, 256, eye.image.shape, np.uint8)
    sharp, soft, chance = vessel_auroc([eye.image, blurred, noise], eye.vessels, eye.fov)
    assert sharp > 0.95 > soft
    assert chance == pytest.approx(0.5, abs=0.03)
