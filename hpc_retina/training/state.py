"""Everything that a run must remember to continue exactly where it stopped."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hpc_retina.training.ema import update_ema
from hpc_retina.training.method import Method, Model


@dataclass
class Counters:
    """How far a run has come."""

    schedule_images: int
    """The run's length at its first start."""
    images_seen: int = 0
    validated_images: int = 0
    best_images: int = 0
    """The images seen when the best model was kept."""
    best_score: float | None = None
    computation: list[dict[str, Any]] = field(default_factory=list)
    """The precision, workers and device that training used, and from how many images on."""


class TrainState:
    """A method, the EMA of its model, the best EMA so far, and the counters."""

    def __init__(self, method: Method[Any, Any]) -> None:
        self.method = method
        self.counters = Counters(method.config.images)
        # Frozen weights, such as a pretrained backbone, are shared and never saved or averaged.
        frozen = {id(p): p for p in method.parameters() if not p.requires_grad}
        self.ema: Model = copy.deepcopy(method.model, dict(frozen)).eval().requires_grad_(False)
        self.best: Model = copy.deepcopy(self.ema, dict(frozen))
        modules = nn.ModuleDict({"method": method, "ema": self.ema, "best": self.best})
        self.networks = {
            name: tensor.detach()
            for name, tensor in modules.state_dict(keep_vars=True).items()
            if id(tensor) not in frozen
        }
        self._live, self._ema, self._best = (
            [
                t
                for name, t in self.networks.items()
                if name.startswith(at) and t.is_floating_point()
            ]
            for at in ("method.model.", "ema.", "best.")
        )

    def advance(self) -> None:
        """Count a step, and update the EMA."""
        config = self.method.config
        self.counters.images_seen += config.batch_size
        seen = self.counters.images_seen
        update_ema(self._ema, self._live, config.ema_halflife, seen, config.batch_size)

    def keep_if_best(self, score: float | None) -> None:
        """Keep the current EMA as the best model, unless an earlier one scored lower."""
        best = self.counters.best_score
        self.counters.validated_images = self.counters.images_seen
        if best is None or (score is not None and score < best):
            torch._foreach_copy_(self._best, self._ema)
            self.counters.best_images, self.counters.best_score = self.counters.images_seen, score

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
