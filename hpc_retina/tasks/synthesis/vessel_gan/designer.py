"""Everything that comes before the painter: from a class and random numbers to an `Eye`."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import (
    MAP_SIDE,
    SPOT,
    TRAIT_INDEX,
    TRAITS,
    Eye,
    TracedEye,
    disc_distance,
    has_both_arcades,
    lesions_of_grade,
)
from hpc_retina.tasks.synthesis.vessel_gan.background import BackgroundVae, map_layout
from hpc_retina.tasks.synthesis.vessel_gan.drawing import Window
from hpc_retina.tasks.synthesis.vessel_gan.given_masks import GivenEye
from hpc_retina.tasks.synthesis.vessel_gan.growing import Forest
from hpc_retina.tasks.synthesis.vessel_gan.growth import GrowthModel, growth_lesson
from hpc_retina.tasks.synthesis.vessel_gan.histograms import Histograms
from hpc_retina.tasks.synthesis.vessel_gan.lesions import SPOT_VIEW, LesionModel, traced_spot_views

_TRAIT_HIDDEN, _CLASS_CODE = 32, 8
_TRAIT_BLUR = 0.6
"""In bins. Traits are learnt with this much noise, so that no eye's own can be recalled."""
_SPOTS_PER_EYE = 24
_LATENT_STRENGTH = 0, 0.25
"""Log-normal, for each eye. Real backgrounds vary more than normal latent codes make them."""
_DISC_COLOUR, _FAINTEST_DISC = [TRAIT_INDEX["disc_red"], TRAIT_INDEX["disc_green"]], [0.12, 0.17]
_BRIGHTEST_RED = -0.08
"""Every sample has a mask of its disc, so the disc must show. These are logarithms."""
_TRIES = 3
"""How often an eye is drawn, at most, to get one with both arcades."""


def design_lesson(eye: TracedEye, rng: np.random.Generator, tips: int) -> dict[str, np.ndarray]:
    """What one real eye teaches the `Designer` in one step."""
    spots = np.full((_SPOTS_PER_EYE, len(SPOT)), np.nan)
    spot_views = np.zeros((_SPOTS_PER_EYE, SPOT_VIEW))
    some = rng.permutation(len(eye.spots))[:_SPOTS_PER_EYE]
    if len(some):
        spots[: len(some)] = eye.spots[some]
        spot_views[: len(some)] = traced_spot_views(eye.traits, eye.spots)[some]
    bin_widths = np.array([(high - low) / bins for low, high, bins in TRAITS.values()])
    arrays = {
        "traits": eye.traits,
        "blurred_traits": eye.traits + _TRAIT_BLUR * bin_widths * rng.standard_normal(len(TRAITS)),
        "maps": eye.maps,
        "layout": map_layout(eye.traits),
        **growth_lesson(eye, rng, tips),
        "spots": spots,
        "spot_views": spot_views,
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}


class Designer(nn.Module):
    """Samples the traits, then the maps, then the vessel tree and the lesions."""

    def __init__(
        self, classes: int, latent_size: int, background_width: int, growth_width: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(max(1, classes), _CLASS_CODE)
        self.traits = Histograms(TRAITS, _CLASS_CODE, _TRAIT_HIDDEN)
        self.background = BackgroundVae(latent_size, background_width)
        self.growth = GrowthModel(growth_width)
        self.lesions = LesionModel(len(TRAITS) + _CLASS_CODE, growth_width // 2)

    def forward(
        self, lesson: Mapping[str, Tensor], noise: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Each part's mean loss on a batch of `design_lesson`, and the VAE's maps for it."""
        classes, code = (
            self.embedding(lesson["labels"]),
            self.traits.scaled(lesson["blurred_traits"]),
        )
        maps, error, divergence = self.background(code, lesson["layout"], lesson["maps"], noise)
        # The tips learn from the VAE's maps, which are what they get when they grow.
        trunks, steps, plans = self.growth(code, maps.detach(), lesson)
        losses = {
            "traits_loss": self.traits.surprise(classes, lesson["blurred_traits"]).sum(1),
            "background_loss": error,
            "kl": divergence,
            "trunks_loss": trunks,
            "growth_loss": steps,
            "branches_loss": plans,
            "lesions_loss": self.lesions.surprise(
                torch.cat([code, classes], 1), lesson["spot_views"], lesson["spots"]
            ),
        }
        return {name: loss.mean() for name, loss in losses.items()}, maps.detach()

    def exact_copy(self) -> "Designer":
        """The copy that can `design`: on the CPU, in float64.

        In float32, a rounding that differs with the device or the batch would grow another tree.
        """
        return copy.deepcopy(self).requires_grad_(False).to("cpu", torch.float64)

    def design(
        self, labels: Sequence[int], rngs: Sequence[np.random.Generator], grades: Sequence[int]
    ) -> list[Eye]:
        """An eye of each class in `labels`. Its lesions fit its DR grade in `grades`."""
        eyes: dict[int, Eye] = {}
        waiting = list(range(len(labels)))
        for _ in range(_TRIES):
            tries = self.complete(
                [labels[at] for at in waiting],
                [rngs[at] for at in waiting],
                [grades[at] for at in waiting],
            )
            eyes.update(zip(waiting, tries, strict=True))
            waiting = [at for at in waiting if not has_both_arcades(eyes[at].traits, eyes[at].tree)]
            if not waiting:
                break
        return list(eyes.values())

    def complete(
        self,
        labels: Sequence[int],
        rngs: Sequence[np.random.Generator],
        grades: Sequence[int],
        given: Sequence[GivenEye] = (),
    ) -> list[Eye]:
        """One try at each eye. What is `given` of them is kept, and the rest is sampled."""
        classes = self.embedding(torch.tensor(labels))
        uniform = np.stack([rng.random(len(TRAITS)) for rng in rngs])
        names = given[0].traits if given else ()
        known = {name: np.array([eye.traits[name] for eye in given]) for name in names}
        traits = self.traits.sample(classes, uniform, known=known)
        spot_count = traits[:, TRAIT_INDEX["log_spots"]]
        spot_count[:] = np.where(grades, spot_count.clip(0), np.log(0.7))
        traits[:, _DISC_COLOUR] = traits[:, _DISC_COLOUR].clip(_FAINTEST_DISC)
        code, maps = self.backgrounds(traits, rngs)
        trees = [eye.tree for eye in given] or Forest(self.growth, traits, code, maps, rngs).grow()
        spots = self.lesions.sample(traits, torch.cat([code, classes], 1), rngs)
        spots = [
            chain[: np.sum((chain[:, 0] < len(lesions_of_grade(grade))).cumprod())]
            for chain, grade in zip(spots, grades, strict=True)
        ]
        return list(map(Eye, traits, maps.numpy(), trees, spots))

    def backgrounds(
        self, traits: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> tuple[Tensor, Tensor]:
        """The code of each eye's traits, and its maps."""
        code = self.traits.scaled(torch.from_numpy(traits))
        layouts = torch.from_numpy(np.stack(list(map(map_layout, traits)))).double()
        size = self.background.latent_size
        latent = np.stack([r.lognormal(*_LATENT_STRENGTH) * r.standard_normal(size) for r in rngs])
        maps = self.background.decode(code, layouts, torch.from_numpy(latent))
        return code, _not_overexposed(maps, traits)


def _not_overexposed(maps: Tensor, traits: np.ndarray) -> Tensor:
    """Dim a background that is so bright that the disc could not stand out from it."""
    near_disc = disc_distance(traits[:, None, None], Window.whole(MAP_SIDE).places()) < 1.5
    reds = maps[:, 0].numpy().max((1, 2), where=near_disc, initial=_BRIGHTEST_RED)
    maps[:, :3] -= torch.from_numpy(reds - _BRIGHTEST_RED)[:, None, None, None]
    return maps
