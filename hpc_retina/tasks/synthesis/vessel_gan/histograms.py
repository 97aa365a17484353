"""Learnt joint distributions of a few quantities, as one histogram after another."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn
from torch.nn import functional as F

from hpc_retina.tasks.synthesis.vessel_gan.anatomy import Variable

_NONE: Mapping[str, Any] = MappingProxyType({})


class Histograms(nn.Module):
    """An autoregressive model: each variable's histogram depends on a context and on those before.

    A value that does not apply is NaN. It is not learnt, and the later variables do not see it.
    """

    def __init__(self, variables: Mapping[str, Variable], context: int, hidden: int) -> None:
        super().__init__()
        count, most = len(variables), max(variable.bins for variable in variables.values())
        self.variables, self.names = variables, list(variables)
        self.from_context = nn.Linear(context, count * hidden)
        self.from_earlier = nn.Parameter(torch.randn(count, count, hidden) / count**0.5)
        self.head = nn.Parameter(torch.zeros(count, hidden, most))
        self.bias = nn.Parameter(torch.zeros(count, most))
        lows, highs, bins = torch.tensor(list(variables.values())).T
        self.lows: Tensor
        self.spans: Tensor
        self.bins: Tensor
        self.register_buffer("lows", lows.clone(), persistent=False)
        self.register_buffer("spans", highs - lows, persistent=False)
        self.register_buffer("bins", bins.clone(), persistent=False)

    @torch.no_grad()
    def favour_low_values(self, name: str, log_odds: float) -> None:
        """Before training, make the first bin of a variable that much likelier than its last."""
        bins = self.variables[name].bins
        self.bias[self.names.index(name), :bins] = torch.linspace(log_odds, 0, bins)

    def scaled(self, values: Tensor) -> Tensor:
        """(..., variables) values as a network's input: their ranges become -2 to 2, and NaN 0."""
        return (4 * self._shares(values) - 2).nan_to_num()

    def _shares(self, values: Tensor) -> Tensor:
        return ((values - self.lows) / self.spans).clamp(0, 1 - 1e-6)

    def _unused_bins(self) -> Tensor:
        return torch.arange(self.bias.shape[1], device=self.bins.device) >= self.bins[:, None]

    def surprise(self, context: Tensor, values: Tensor) -> Tensor:
        """The (N, variables) negative log likelihoods of `values`, given the (N, context)."""
        count = len(self.names)
        earlier = self.from_earlier * values.new_ones(count, count).triu(1)[..., None]
        hidden = self.from_context(context) + self.scaled(values) @ earlier.flatten(1)
        hidden = F.silu(hidden).unflatten(1, (count, -1)).transpose(0, 1)
        bias = self.bias.masked_fill(self._unused_bins(), -1e4)
        logits = torch.baddbmm(bias[:, None], hidden, self.head).flatten(0, 1)
        chosen = (self._shares(values).nan_to_num() * self.bins).long().T.flatten()
        return F.cross_entropy(logits, chosen, reduction="none").view(count, -1).T * ~values.isnan()

    def sample(
        self,
        context: Tensor,
        uniform: np.ndarray,
        temperature: float = 1,
        known: Mapping[str, np.ndarray] = _NONE,
    ) -> np.ndarray:
        """The first V variables, from (N, V) uniform numbers, on the CPU.

        A temperature below 1 makes rare values rarer. `known` values are kept, and may be NaN.
        """
        count, width, _ = self.head.shape
        weights = self.from_context.weight.numpy().reshape(count, width, -1)
        offsets = self.from_context.bias.numpy().reshape(count, width)
        earlier, head, bias = self.from_earlier.numpy(), self.head.numpy(), self.bias.numpy()
        values, scaled = np.empty(uniform.shape), np.empty(uniform.shape)
        for at, name in enumerate(self.names[: uniform.shape[1]]):
            low, high, bins = self.variables[name]
            if name in known:
                shares = (known[name] - low) / (high - low)
            else:
                hidden = context.numpy() @ weights[at].T + offsets[at]
                hidden += scaled[:, :at] @ earlier[:at, at]
                logits = special.expit(hidden) * hidden @ head[at, :, :bins] + bias[at, :bins]
                shares = _quantiles(logits / temperature, uniform[:, at])
                shares = shares.round() if bins == 2 else shares
            values[:, at] = low + (high - low) * shares
            scaled[:, at] = np.nan_to_num(4 * shares.clip(0, 1) - 2)
        return values


def _quantiles(logits: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Where, from 0 to 1, each of N histograms reaches its `uniform` share of the probability."""
    masses = np.exp(logits - logits.max(1, keepdims=True))
    totals = masses.cumsum(1)
    wanted, rows = uniform * totals[:, -1], np.arange(len(logits))
    chosen = (totals < wanted[:, None]).sum(1)
    return np.asarray(
        (chosen + 1 - (totals[rows, chosen] - wanted) / masses[rows, chosen]) / logits.shape[1]
    )


def perceptron(inputs: int, width: int, layers: int) -> nn.Sequential:
    sizes = [inputs, *[width] * (layers - 1)]
    return nn.Sequential(*(part for size in sizes for part in (nn.Linear(size, width), nn.SiLU())))
