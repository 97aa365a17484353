"""Everything that a run must remember to continue exactly where it stopped."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hpc_retina.training.method import Method, Model

_WARM_UP = 0.1  # early on, the half-life is at most this share of the images seen


@dataclass
class Counters:
    schedule_images: int
    """The run's length at its first start."""
    images_seen: int = 0
    validated_images: int = 0
    kept_images: int = 0
    """Where the kept model is from."""
    kept_score: float | None = None


class TrainState:
    def __init__(self, method: Method[Any, Any]) -> None:
        self.method = method
        self.counters = Counters(method.config.images)
        # Frozen weights, such as a pretrained backbone, are shared and never saved or averaged.
        frozen = {id(p): p for p in method.parameters() if not p.requires_grad}
        self.average: Model = copy.deepcopy(method.model, dict(frozen)).eval().requires_grad_(False)
        self.kept: Model = copy.deepcopy(self.average, dict(frozen))
        modules = nn.ModuleDict({"method": method, "average": self.average, "kept": self.kept})
        self.networks = {
            name: tensor.detach()
            for name, tensor in modules.state_dict(keep_vars=True).items()
            if id(tensor) not in frozen
        }
        self._live, self._averaged, self._kept = (
            [
                t
                for name, t in self.networks.items()
                if name.startswith(at) and t.is_floating_point()
            ]
            for at in ("method.model.", "average.", "kept.")
        )

    def advance(self) -> None:
        """Count a step, and move the average towards its weights."""
        config = self.method.config
        self.counters.images_seen += config.batch_size
        half_life = min(config.average_images, _WARM_UP * self.counters.images_seen)
        if half_life:
            weight = 1 - 0.5 ** (config.batch_size / half_life)
            torch._foreach_lerp_(self._averaged, self._live, weight)
        else:
            torch._foreach_copy_(self._averaged, self._live)

    def offer(self, score: float | None) -> None:
        """Keep the current average unless an earlier one scored lower."""
        best = self.counters.kept_score
        self.counters.validated_images = self.counters.images_seen
        if best is None or (score is not None and score < best):
            torch._foreach_copy_(self._kept, self._averaged)
            self.counters.kept_images, self.counters.kept_score = self.counters.images_seen, score

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.networks)
        for name, optimizer in self.method.optimizers.items():
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{name}.{index}.{key}": slots[key] for key in slots}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor], counters: Mapping[str, Any]) -> None:
        self.counters = Counters(**counters)
        for name, tensor in self.networks.items():
            tensor.copy_(tensors[name])
        for name, optimizer in self.method.optimizers.items():
            prefix = f"optimizer.{name}."
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            slots: dict[int, dict[str, Tensor]] = {}
            for key, tensor in tensors.items():
                if key.startswith(prefix):
                    index, slot = key.removeprefix(prefix).split(".", 1)
                    if tensor.ndim:  # a fused optimiser assumes the parameter's memory layout
                        tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
                    slots.setdefault(int(index), {})[slot] = tensor
            optimizer.load_state_dict({**optimizer.state_dict(), "state": slots})
