import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage, stats
from skimage.measure import shannon_entropy
from sklearn.metrics.pairwise import cosine_similarity, polynomial_kernel
from sklearn.neighbors import NearestNeighbors
from support import shuffled

from hpc_retina.metrics.distributions import frechet_distance, kernel_distance, neighbourhoods
from hpc_retina.nn.filters import find_disc
from hpc_retina.phantoms.fundus import phantom
from hpc_retina.tasks.synthesis.comparison import channel_statistics, cosine_similarities, halves
from hpc_retina.tasks.synthesis.handcrafted_features import (
    energy_distance,
    handcrafted_features,
    variety,
)
from hpc_retina.tasks.synthesis.vessels import segment_vessels, tree_measures

EYES = [phantom(seed, 64, "left") for seed in range(24)]
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(60, 6)), RNG.normal(0.4, 1.3, (50, 6)) @ RNG.normal(0, 0.4, (6, 6))


def test_colour_statistics_agree_with_scipy():
    eye = EYES[0]
    found, green = channel_statistics(eye.image, eye.fov), eye.image[eye.fov][:, 1] / 255
    assert [found[name] for name in found if name.endswith("green")] == pytest.approx(
        [
            green.mean(),
            green.var(),
            stats.skew(green),
            stats.kurtosis(green, fisher=False),
            shannon_entropy(green),
        ]
    )
    assert cosine_similarities(A[:, :3], B[:, :3]) == pytest.approx(
        cosine_similarity(A[:, :3], B[:, :3])
    )


@pytest.mark.parametrize("lit", [True, False])
def test_a_flat_or_empty_image_has_finite_measures(lit):
    image, fov = np.full((32, 32, 3), 70 * lit, np.uint8), np.full((32, 32), lit)
    assert np.isfinite(list(channel_statistics(image, fov).values())).all()
    assert set(tree_measures(segment_vessels(image, fov), fov).values()) == {0}


def test_frechet_distance_agrees_with_the_matrix_root_and_a_closed_form():
    a, b = np.cov(A.T), np.cov(B.T)
    expected = np.sum((A.mean(0) - B.mean(0)) ** 2) + np.trace(a + b - 2 * linalg.sqrtm(a @ b).real)
    assert frechet_distance(A, B) == pytest.approx(expected)
    few = RNG.normal(size=(5, 40))  # fewer images than features
    assert frechet_distance(few, few + 2) == pytest.approx(40 * 2**2)


def test_kid_agrees_with_scikit_learns_kernel_and_is_unbiased():
    def others(x):
        return polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()

    expected = others(A) + others(B) - 2 * polynomial_kernel(A, B).mean()
    assert kernel_distance(A, B) == pytest.approx(expected)
    alike = [kernel_distance(*np.random.default_rng(n).normal(size=(2, 10, 6))) for n in range(500)]
    assert abs(np.mean(alike)) < 3 * stats.sem(alike)


def test_precision_recall_and_coverage_agree_with_a_neighbour_search():
    def balls(centres, points):
        reach = NearestNeighbors(n_neighbors=5).fit(centres).kneighbors()[0][:, -1]
        return np.linalg.norm(points[:, None] - centres, axis=2) < reach

    assert neighbourhoods(B, A) == pytest.approx(
        {
            "precision": balls(A, B).any(axis=1).mean(),
            "recall": balls(B, A).any(axis=1).mean(),
            "coverage": balls(A, B).any(axis=0).mean(),
        }
    )


def test_a_drawn_tree_has_its_known_length_and_scattered_dashes_have_none():
    tree, dashes, fov = np.zeros((100, 100), bool), np.zeros((100, 100), bool), np.ones((100, 100))
    tree[50, 10:90] = tree[20:50, 30] = tree[50:80, 60] = True
    dashes[5::10, 10:24] = True
    assert tree_measures(tree, fov) == pytest.approx(
        {"vessel_density": 0.0139, "branch_length": 1.39, "branch_points": 2}, rel=0.02
    )
    assert list(tree_measures(dashes, fov).values()) == pytest.approx([0.014, 0, 0])


def test_blur_noise_and_vessel_like_texture_have_far_less_of_a_tree():
    def textured(image):
        smooth = ndimage.median_filter(image, (7, 7, 1)).astype(float)
        phases = np.exp(1j * np.angle(np.fft.fft2(RNG.normal(size=(64, 64)))))[..., None]
        detail = np.fft.ifft2(np.fft.fft2(image - smooth, axes=(0, 1)) * phases, axes=(0, 1)).real
        return (smooth + detail).clip(0, 255).astype(np.uint8)

    def length(change):
        found = ((segment_vessels(change(eye.image), eye.fov), eye.fov) for eye in EYES[:8])
        return np.mean([tree_measures(*pair)["branch_length"] for pair in found])

    real = length(lambda image: image)
    assert length(lambda image: ndimage.gaussian_filter(image, (2, 2, 0))) < real / 2
    assert length(lambda image: shuffled(image, RNG)) < real / 10
    assert length(textured) < real / 3


def test_the_validation_distance_sees_lost_vessels_and_collapse():
    images = np.stack([eye.image for eye in EYES])
    real, other = handcrafted_features(images[:12]), handcrafted_features(images[12:])
    bare = handcrafted_features(ndimage.median_filter(images[12:], (1, 7, 7, 1)))
    assert energy_distance(bare, real) > 5 * abs(energy_distance(other, real))
    assert variety(other, real) > 0.8
    assert variety(other[[0, 1, 2] * 4], real) < 0.1


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_disc_is_found(side):
    for seed in range(10):
        eye = phantom(seed, 96, side)
        brightest = np.unravel_index(
            ndimage.gaussian_filter(eye.image[..., 2], 3).argmax(), (96, 96)
        )
        found = find_disc(eye.image.transpose(2, 0, 1), eye.fov[None])
        assert found == pytest.approx(np.divide(brightest, 96) - 0.5, abs=0.04)


@given(st.lists(st.sampled_from("abcdefgh"), min_size=1), st.integers(0, 99))
def test_halves_share_no_patient_and_lose_no_image(names, seed):
    patients = pd.Series(names)
    first, second = halves(patients, np.random.default_rng(seed))
    assert sorted([*first, *second]) == list(range(len(names)))
    assert not set(patients[first]) & set(patients[second])
    assert abs(len(first) - len(second)) <= patients.value_counts().max()
