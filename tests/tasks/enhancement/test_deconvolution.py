"""Deconvolution undoes a blur that leaves lines in the spectrum, and touches nothing else."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.enhancement.deconvolution import estimate_blur, lost_detail
from hpc_retina.tasks.enhancement.inference import as_batch, enhance_photograph
from hpc_retina.tasks.enhancement.relighting import RestoringEnhancer

EYE = phantom(0, 384, "left")
INTERIOR = ndimage.distance_transform_edt(np.pad(EYE.fov, 1))[1:-1, 1:-1] > 16


def blurred(kernel):
    kernel = np.asarray(kernel, float)[..., None]
    image = ndimage.convolve(EYE.image.astype(float), kernel / kernel.sum())
    return image.round().astype(np.uint8) * EYE.fov[..., None]


def error(image):
    return np.sqrt(np.square(image.astype(float) - EYE.image)[INTERIOR].mean())


@pytest.mark.parametrize(("height", "width"), [(5, 5), (3, 7), (7, 1)])
def test_the_sides_of_a_box_blur_are_found(height, width):
    blur = estimate_blur(*as_batch(blurred(np.ones((height, width))), EYE.fov)).blur
    sides = (blur.width, blur.length) if blur.angle == 0 else (blur.length, blur.width)
    assert sides == pytest.approx((height, width), abs=0.6)


@pytest.mark.parametrize(
    "kernel",
    [np.ones((5, 7)), np.hypot(*np.mgrid[-3:4, -3:4]) <= 3.2, np.eye(7)],
    ids=["box", "defocus", "motion"],
)
def test_even_an_untrained_enhancer_undoes_a_blur(kernel):
    soft = blurred(kernel)
    model = RestoringEnhancer(64, [4, 8], 1, 16, 8).eval()
    assert error(enhance_photograph(model, soft, EYE.fov)[0]) < 0.85 * error(soft)


@pytest.mark.parametrize("side", [384, 256, 150])
@pytest.mark.parametrize("method", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
def test_a_sharp_or_enlarged_photograph_is_not_taken_for_a_blurred_one(side, method):
    enlarged = Image.fromarray(phantom(0, side, "left").image).resize((384, 384), method)
    assert lost_detail(*as_batch(np.array(enlarged), EYE.fov)) is None


@pytest.mark.parametrize("spread", [0, 0.1])
def test_a_blank_or_noisy_frame_has_no_blur(spread):
    mask = as_batch(EYE.image, EYE.fov)[1]
    noise = torch.randn(1, 3, 384, 384, generator=torch.manual_seed(0))
    assert lost_detail((0.5 + spread * noise) * mask, mask) is None
