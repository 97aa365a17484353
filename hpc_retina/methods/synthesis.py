"""What models that draw photographs from noise have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpc_retina.methods.devices import to_pictures
from hpc_retina.methods.protocol import Model

SAMPLE_COUNT = 32
_LIT_LEVEL = 16


class Synthesiser(Model):
    def __init__(self, size: int, latent_size: int, **spec: Any) -> None:
        super().__init__(size=size, latent_size=latent_size, **spec)
        self.size, self.latent_size = size, latent_size

    def forward(self, noise: Tensor) -> Tensor:
        """Standard normal (N, latent_size) to (N, 3, size, size) in [0, 1]."""
        raise NotImplementedError

    @torch.no_grad()
    def sample(self, numbers: Sequence[int], seed: int = 0) -> np.ndarray:
        """Images `numbers` of the set with this seed, uint8 (N, size, size, 3)."""
        streams = (np.random.SeedSequence(seed, spawn_key=[number]) for number in numbers)
        noise = [np.random.default_rng(s).standard_normal(self.latent_size) for s in streams]
        return to_pictures(self(torch.from_numpy(np.array(noise, np.float32)).to(self.device)))


def lit_area(images: np.ndarray) -> np.ndarray:
    """The field of view of synthetic (N, H, W, 3) images: what lit pixels enclose on four sides."""
    lit = np.maximum(np.maximum(images[..., 0], images[..., 1]), images[..., 2]) >= _LIT_LEVEL
    inside = np.ones_like(lit)
    for axis in (1, 2):
        inside &= np.logical_or.accumulate(lit, axis)
        inside &= np.flip(np.logical_or.accumulate(np.flip(lit, axis), axis), axis)
    return inside
