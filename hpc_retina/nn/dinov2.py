"""DINOv2 (Oquab et al. 2023), read from its published safetensors file.

transformers has this network, but renames its weights between releases, and a saved grader must
open in every later one. A test holds the two to the same output.
"""

import json
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.errors import UserError
from hpc_retina.store.atomic import checksum
from hpc_retina.store.pretrained import CONFIG, WEIGHTS
from hpc_retina.training.devices import pick_device, to_unit
from hpc_retina.training.precision import feature_precision

PATCH = 14
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PUBLISHED_NAMES = {
    "embeddings.patch_embeddings.projection": "patches",
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "positions",
    "encoder.layer": "blocks",
    "attention.attention.": "",
    "attention.output.dense": "mix",
    "mlp.fc1": "widen",
    "mlp.fc2": "narrow",
    "layer_scale1.lambda1": "attention_scale",
    "layer_scale2.lambda1": "mlp_scale",
    "layernorm": "norm",
}


class Block(nn.Module):
    """One transformer block, with LayerScale."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (nn.LayerNorm(width, 1e-6) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_scale, self.mlp_scale = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (
            layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.attention_scale * self.mix(attended)
        return tokens + self.mlp_scale * self.narrow(F.gelu(self.widen(self.norm2(tokens))))


class Dinov2(nn.Module):
    """The vision transformer. Images are resized to `grid` by `grid` patches."""

    def __init__(self, width: int, depth: int, heads: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + grid**2, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(_STD).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, 3, S, S) in [0, 1] to each block's (N, 1 + grid^2, width) tokens."""
        images = F.interpolate(images, self.grid * PATCH, mode="bicubic", antialias=True)
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 would lose faint detail
            patches = self.patches((images - self.mean) / self.std).flatten(2).mT
        tokens = (
            torch.cat([self.class_token.expand(len(images), 1, -1), patches], 1) + self.positions
        )
        layers = []
        for block in self.blocks:
            layers.append(tokens := block(tokens))
        return layers

    def load_published(self, folder: Path) -> None:
        try:
            weights = {}
            for name, tensor in safetensors.torch.load_file(folder / WEIGHTS).items():
                for published_name, our_name in _PUBLISHED_NAMES.items():
                    name = name.replace(published_name, our_name)
                weights[name] = tensor.float()
            weights.pop("embeddings.mask_token", None)
            weights["positions"] = self._on_grid(weights["positions"])
            self.load_state_dict(weights)
        except (safetensors.SafetensorError, KeyError, RuntimeError):
            raise _not_dinov2(folder) from None

    def _on_grid(self, positions: Tensor) -> Tensor:
        side = round((positions.shape[1] - 1) ** 0.5)
        plane = positions[:, 1:].mT.unflatten(2, (side, side))
        plane = F.interpolate(plane, self.grid, mode="bicubic")
        return torch.cat([positions[:, :1], plane.flatten(2).mT], dim=1)


def published_shape(folder: Path) -> tuple[int, int, int]:
    """Width, depth and heads."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if config["model_type"] == "dinov2" and not config.get("use_swiglu_ffn"):
            return config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    except (ValueError, KeyError):
        pass
    raise _not_dinov2(folder)


def _not_dinov2(folder: Path) -> UserError:
    return UserError(
        f"{folder} does not hold whole DINOv2 weights.\n"
        "Use the files of facebook/dinov2-small, dinov2-base or dinov2-large as published."
    )


SIDE = 224
_BATCH = {"cpu": 4, "cuda": 64}


def published(backbone: Path, device: torch.device) -> Dinov2:
    """The network for `features`, with its blocks' matrices rounded to bfloat16 on every device.

    Rounding them shifts all features in one direction. If only some machines did it, KID between
    features from two machines would measure that shift.
    """
    network = Dinov2(*published_shape(backbone), SIDE // PATCH)
    network.load_published(backbone)
    for layer in network.blocks.modules():
        if isinstance(layer, nn.Linear):
            layer.bfloat16().float()
    return network.eval().to(device)


@torch.no_grad()
def features(network: Dinov2, pictures: Iterable[np.ndarray]) -> torch.Tensor:
    """uint8 (S, S, 3) pictures, read a batch at a time, to (N, F) class tokens on the CPU."""
    device, stream, parts = network.mean.device, iter(pictures), []
    bfloat16 = feature_precision(device).bfloat16
    while batch := list(islice(stream, _BATCH[device.type])):
        images = to_unit(np.stack(batch), device).permute(0, 3, 1, 2)
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            tokens = network(images)[-1][:, 0]
        parts.append(network.norm(tokens).cpu())
    return torch.cat(parts)


class Features:
    """DINOv2 features of pictures. The weights are loaded on first use."""

    def __init__(self, backbone: Path) -> None:
        self._backbone = backbone
        published_shape(backbone)  # refuses another kind of model before any job is queued
        self.identity = checksum(backbone / WEIGHTS)
        self.cache_key = [self.identity, SIDE, "bfloat16 weights"]

    @cached_property
    def _network(self) -> Dinov2:
        return published(self._backbone, pick_device(exact=True))

    def of(self, pictures: Iterable[np.ndarray]) -> np.ndarray:
        return features(self._network, pictures).numpy()
