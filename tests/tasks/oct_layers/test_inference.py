"""The invariants of the layer model, against enumeration and dense algebra."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scan_sets import small_scan
from scipy import special, stats

from hpc_retina.phantoms.oct import Eye
from hpc_retina.tasks.oct_layers import patches, shape_prior
from hpc_retina.tasks.oct_layers.chains import Links, sum_product
from hpc_retina.tasks.oct_layers.inference import Inference

seeds = st.integers(0, 2**32 - 1)
COUPLING = 0.1


def problem(seed, count=3, height=7, width=4, rank=2, scans=1):
    """A random prior, its inference, and φ."""
    rng = np.random.default_rng(seed)
    mean = np.sort(rng.uniform(0.2, 0.8, (count, width)), axis=0) * height
    prior = shape_prior.Prior(mean, rng.normal(0, 0.7, (count, width, rank)), rng.uniform(0.1, 1))
    return (
        prior,
        inference_of(prior),
        torch.tensor(rng.normal(-3, 2, (scans, count, height, width))),
    )


def inference_of(prior):
    return Inference(torch.tensor(prior.mean), torch.tensor(prior.modes), prior.variance, COUPLING)


class Dense:
    """The model as its definition has it, with every matrix in full."""

    def __init__(self, prior):
        self.mean, (count, width) = prior.mean, prior.mean.shape
        modes, eye = prior.modes.reshape(count * width, -1), np.eye(count * width)
        self.covariance = modes @ modes.T + prior.variance * eye
        self.precision = np.linalg.inv(self.covariance)
        blocks = np.linalg.inv(self.precision * np.tile(np.eye(width), (count, count)))
        self.a, self.s = blocks @ self.precision - eye, np.diag(blocks) / COUPLING
        self.h = self.precision + self.a.T / self.s @ self.a

    def log_link(self, k, j, above, row):
        width = self.mean.shape[1]
        upper, lower = (k - 1) * width + j, k * width + j
        slope = self.covariance[upper, lower] / self.covariance[upper, upper]
        variance = self.covariance[lower, lower] - slope * self.covariance[upper, lower]
        centre = self.mean[k, j] + slope * (above - self.mean[k - 1, j])
        return stats.norm.logpdf(row, centre, variance**0.5)

    def enumerate(self, phi, x):
        """Expected rows and their spread, log Z, and J's data, shape and entropy terms."""
        count, height, width = phi.shape
        centres = self.mean - (self.a @ x.ravel()).reshape(count, width)
        spreads = self.s.reshape(count, width) ** 0.5
        rows = np.array(list(itertools.combinations_with_replacement(range(height), count)))
        moments, log_z, terms = [], 0, np.zeros(3)
        for j in range(width):
            data = phi[np.arange(count), rows, j].sum(axis=1)
            shape = stats.norm.logpdf(rows, centres[:, j], spreads[:, j]).sum(axis=1)
            shape += sum(self.log_link(k, j, rows[:, k - 1], rows[:, k]) for k in range(1, count))
            q = special.softmax(data + shape)
            log_z += special.logsumexp(data + shape)
            moments.append([q @ rows, np.sqrt(q @ (rows - q @ rows) ** 2)])
            terms -= q @ data, q @ shape, special.entr(q).sum()
        return *np.transpose(moments, (1, 2, 0)), log_z, terms


@given(seeds)
def test_posterior_terms_and_objective_equal_enumeration(seed):
    prior, inference, phi = problem(seed)
    dense, x = Dense(prior), np.random.default_rng(seed).normal(0, 1, prior.mean.shape)
    rows, spread, log_z, terms = dense.enumerate(phi[0].numpy(), x)
    found = inference.update_columns(phi, torch.tensor(x)[None], math.inf, terms=True)
    data, shape = (part.sum().item() for part in found.terms)
    np.testing.assert_allclose(found.rows[0], rows, atol=1e-9)
    np.testing.assert_allclose(found.spread[0], spread, atol=1e-7)
    np.testing.assert_allclose([data, shape, -log_z - data - shape], terms, atol=1e-8)
    assert found.log_z.item() == pytest.approx(log_z, abs=1e-9)

    posterior, x = np.linalg.inv(dense.h), x.ravel()
    ratio = dense.precision @ posterior
    divergence = np.trace(ratio) + x @ dense.precision @ x - len(x) - np.linalg.slogdet(ratio)[1]
    blur = np.trace(dense.a @ posterior @ dense.a.T / dense.s)
    constant = (np.linalg.slogdet(dense.h)[1] - np.linalg.slogdet(dense.precision)[1]) / 2
    short = inference.objective(found, torch.tensor(x).view(1, *rows.shape)).item()
    assert short + constant == pytest.approx(terms.sum() + (blur + divergence) / 2, abs=1e-8)


@given(seeds, st.sampled_from([1, 1000]))
def test_marginals_equal_enumeration_however_sharply_the_image_disagrees(seed, sharpness):
    rng = np.random.default_rng(seed)
    unary, starts = rng.normal(0, sharpness, (3, 5, 1)), np.sort(rng.integers(0, 4, (3, 1)), axis=0)
    links = rng.uniform([[[-2]], [[-1]], [[0.05]]], 2, (3, 2, 1))
    places = np.array(list(itertools.product(range(5), repeat=3)))
    rows = places + starts.T
    logs = stats.norm.logpdf(rows[:, 1:], links[0].T + links[1].T * rows[:, :-1], links[2].T ** 0.5)
    logs = logs.sum(axis=1) + unary[np.arange(3), places, 0].sum(axis=1)
    logs[(np.diff(rows) < 0).any(axis=1)] = -np.inf
    found = sum_product(torch.tensor(unary), torch.tensor(starts), Links(*torch.tensor(links)))
    expected = [np.bincount(column, special.softmax(logs)) for column in places.T]
    np.testing.assert_allclose(found.marginals[..., 0], expected, atol=1e-9)
    np.testing.assert_allclose(found.marginals.sum(dim=1), 1)
    assert found.log_z.item() == pytest.approx(special.logsumexp(logs))


@given(seeds, st.integers(0, 5))
def test_the_factored_algebra_equals_the_dense(seed, rank):
    prior, inference, _ = problem(seed, width=6, rank=rank)
    dense, values = Dense(prior), np.random.default_rng(seed).normal(0, 3, prior.mean.shape)
    mean, given_values = prior.mean.ravel(), torch.tensor(values)[None]
    x = np.linalg.solve(dense.h, -dense.a.T / dense.s @ (values.ravel() - mean))
    np.testing.assert_allclose(inference.s.ravel(), dense.s)
    np.testing.assert_allclose(inference.update_shape(given_values).ravel(), x, atol=1e-8)
    predicted = inference.predicted(given_values).ravel()
    np.testing.assert_allclose(predicted, mean - dense.a @ values.ravel(), atol=1e-8)


@given(seeds)
def test_the_objective_never_rises(seed):
    _, inference, phi = problem(seed, height=20, width=6)
    rows, values = inference.first_guess(phi), []
    for _ in range(6):
        x = inference.update_shape(rows)
        columns = inference.update_columns(phi, x, math.inf)
        rows = columns.rows
        values.append(inference.objective(columns, x).item())
    assert (np.diff(values) <= 1e-9).all()
    assert values[-1] < values[0]


@given(seeds, st.sampled_from([0, 1, 1e4]))
def test_boundaries_are_finite_ordered_and_in_the_image_for_any_input(seed, scale):
    _, inference, phi = problem(seed, count=4, height=40)
    found = inference(phi * scale, reach=2)
    assert all(part.isfinite().all() for part in (*found[:3], *found.terms))
    assert (found.rows.diff(dim=1) >= 0).all()
    assert 0 <= found.rows.min() <= found.rows.max() <= 39 + 1e-9


@pytest.fixture(scope="module")
def fitted():
    """Rathke's model from phantoms: the inference, a function giving φ, and four other scans."""
    scans = [small_scan(Eye(seed)) for seed in range(16)]
    images = [scan.bscans[0].astype(np.float32) / 255 for scan in scans]
    lines, rng = np.array([scan.boundaries[0] for scan in scans], float), np.random.default_rng(0)
    drawn = [
        patches.draw_patches(*pair, 50, rng) for pair in zip(images[4:], lines[4:], strict=True)
    ]
    model = patches.fit_patches([np.concatenate(parts) for parts in zip(*drawn, strict=True)])
    folded = [torch.tensor(part).float() for part in patches.folded(model)]

    def phi(*scans):
        return torch.stack([patches.patch_terms(torch.tensor(one), *folded, 1) for one in scans])

    prior = shape_prior.with_broad_modes(shape_prior.fit_prior(lines[4:], 4), 96)
    return inference_of(prior), phi, images[:4], lines[:4], model


def test_the_folded_appearance_equals_each_patchs_own_posterior(fitted):
    _, phi, (image, *_), _, model = fitted
    patch = image[33:48, 13:28].astype(float)
    z = np.tensordot(patch - patch.mean() - model.mean_patch, model.basis, axes=2)
    logs = [
        stats.multivariate_normal.logpdf(z, mean, np.linalg.inv(precision))
        for mean, precision in zip(model.means, model.precisions, strict=True)
    ]
    np.testing.assert_allclose(phi(image)[0, :, 40, 20], special.log_softmax(logs)[9:], atol=2e-3)


def test_unseen_phantoms_are_segmented_and_a_constant_changes_nothing(fitted):
    inference, phi, images, lines, _ = fitted
    rows = inference(phi(*images)).rows
    assert np.abs(rows.numpy() - lines).mean() < 0.6
    brighter = inference(phi(*(image + np.float32(0.3) for image in images))).rows
    np.testing.assert_allclose(brighter, rows, atol=1e-3)


def test_batched_equals_single_and_windowed_equals_full(fitted):
    inference, phi, images, *_ = fitted
    terms = phi(*images[:2], images[2][::-1].copy())  # the last takes more rounds to settle
    together = inference(terms).rows
    np.testing.assert_allclose(torch.cat([inference(t[None]).rows for t in terms]), together)
    assert 12 * inference.s.max() ** 0.5 < 48
    np.testing.assert_allclose(inference(terms[:2], math.inf).rows, together[:2], atol=1e-6)


@pytest.mark.parametrize("value", [0.0, 1.0, None], ids=["blank", "saturated", "shadowed"])
def test_spoilt_columns_give_finite_output_and_spare_the_others(fitted, value):
    inference, phi, (image, *_), lines, _ = fitted
    image = image.copy()
    image[:, 8:14] = image[:, 8:14] * 0.1 if value is None else value
    found = inference(phi(image))
    assert all(part.isfinite().all() for part in (*found[:3], *found.terms))
    assert np.abs(found.rows[0].numpy() - lines[0])[:, 22:].mean() < 1


def test_the_prior_is_probabilistic_pca():
    drawn = np.random.default_rng(0).normal(0, np.linspace(1, 6, 12), (30, 12))
    prior = shape_prior.fit_prior(drawn.reshape(30, 3, 4), 5)
    values, vectors = np.linalg.eigh(np.cov(drawn, rowvar=False))
    values[:7] = values[:7].mean()
    np.testing.assert_allclose(Dense(prior).covariance, vectors * values @ vectors.T, atol=1e-9)


def test_partly_drawn_scans_give_nearly_the_prior_of_whole_ones():
    whole = np.array([small_scan(Eye(seed)).boundaries[0] for seed in range(12)], float)
    whole += np.linspace(-20, 20, 12)[:, None, None]  # a mean of what is drawn would be far off
    partial = whole.copy()
    partial[:6, :, :14], partial[6:9, :, 40:50], partial[::3, 2] = np.nan, np.nan, np.nan
    assert np.abs(shape_prior.completed(partial) - whole).max() < 4
    assert np.abs(shape_prior.fit_prior(partial, 4).mean - whole.mean(axis=0)).max() < 1


def test_local_modes_follow_a_swelling_that_no_training_scan_had():
    lines = np.array([small_scan(Eye(s), columns=128).boundaries[0] for s in range(9)], float) + 40
    swollen = lines[0].copy()
    swollen[:5] -= 25 * np.exp(-(((np.arange(128) - 40) / 12) ** 2))
    phi = torch.tensor(-((np.arange(160)[:, None] - swollen[:, None]) ** 2) / 2).clamp(min=-12)
    plain = shape_prior.fit_prior(lines[1:], 4)
    rigid, adapting = (
        np.abs(
            inference_of(shape_prior.with_broad_modes(prior, 160))(phi[None]).rows.numpy() - swollen
        )
        for prior in (plain, shape_prior.with_local_modes(plain, lines[1:], 24, 1.5))
    )
    assert adapting.max() < 1.5 and rigid.max() > 10
