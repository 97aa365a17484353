"""The model of lesions: a chain of round spots, each placed from the one before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    LESIONS,
    MAX_SPOTS,
    SPOT,
    disc_centre,
    field_depth,
    fovea,
    spot_places,
    trait,
)
from hpc_retina.tasks.synthesis.vessel_gan.histograms import Histograms, perceptron

SPOT_VIEW = 15 + len(LESIONS)
_TRIES, _RIM = 4, 0.02


def spot_views(
    traits: np.ndarray, previous: np.ndarray, places: np.ndarray, done: np.ndarray
) -> np.ndarray:
    """(N, SPOT_VIEW): what is known after `done` spots, of which the last is `previous`."""
    kinds, log_distances, directions, log_radii, log_contrasts = previous.T
    vectors = [3 * places, 3 * (places - fovea(traits)), 3 * (places - disc_centre(traits))]
    last = [
        log_distances + 3.5,
        np.cos(directions),
        np.sin(directions),
        log_radii + 5.5,
        log_contrasts + 2.5,
    ]
    last += [kinds.astype(int) == kind for kind in range(len(LESIONS))]
    progress = [done == 0, np.log1p(done) - 2, done / np.exp(trait(traits, "log_spots"))]
    return np.column_stack(
        [
            *np.real(vectors),
            *np.imag(vectors),
            *(done > 0) * np.array(last),
            *progress,
            4 * np.abs(places),
        ]
    )


def traced_spot_views(traits: np.ndarray, spots: np.ndarray) -> np.ndarray:
    """What was known before each of a real eye's spots."""
    places = np.append(fovea(traits), spot_places(traits, spots))[:-1]
    return spot_views(traits, np.roll(spots, 1, 0), places, np.arange(len(spots)))


class LesionModel(nn.Module):
    """Predicts the next spot. How many there are is a trait of the eye."""

    def __init__(self, code: int, width: int) -> None:
        super().__init__()
        self.network = perceptron(code + SPOT_VIEW, width, 2)
        self.spots = Histograms(SPOT, width, width // 2)

    def surprise(self, code: Tensor, views: Tensor, spots: Tensor) -> Tensor:
        """Each eye's mean negative log likelihood of (N, T, len(SPOT)) of its spots."""
        inputs = torch.cat([code[:, None].expand(-1, views.shape[1], -1), views], 2)
        surprise = self.spots.surprise(self.network(inputs.flatten(0, 1)), spots.flatten(0, 1))
        return surprise.reshape(len(code), -1).sum(1) / views.shape[1]

    def sample(
        self, traits: np.ndarray, code: Tensor, rngs: Sequence[np.random.Generator]
    ) -> list[np.ndarray]:
        """Each eye's spots. One that falls outside the field is drawn again, a few times."""
        counts = np.exp(trait(traits, "log_spots")).astype(int).clip(max=MAX_SPOTS)
        spots, places = np.zeros((len(traits), counts.max() + 1, len(SPOT))), fovea(traits)
        for done in range(counts.max()):
            eyes = np.flatnonzero(counts > done)
            views = spot_views(
                traits[eyes], spots[eyes, done - 1], places[eyes], np.full(len(eyes), done)
            )
            context = self.network(torch.cat([code[eyes], torch.from_numpy(views)], 1))
            uniform = np.concatenate(
                [rngs[eye].random((_TRIES, len(SPOT))) for eye in eyes.tolist()]
            )
            tries = self.spots.sample(context.repeat_interleave(_TRIES, 0), uniform)
            tries = tries.reshape(len(eyes), _TRIES, -1)
            ends = places[eyes, None] + np.exp(tries[..., 1] + 1j * tries[..., 2])
            first_inside = field_depth(traits[eyes, None], ends).clip(max=_RIM).argmax(1)
            chosen = np.arange(len(eyes)), first_inside
            spots[eyes, done], places[eyes] = tries[chosen], ends[chosen]
        return [chain[:count] for chain, count in zip(spots, counts, strict=True)]
