"""Exact sum-product down the boundaries of each column (Rathke, Schmidt and Schnörr 2014).

N columns are solved at once. Each of K boundaries is sought in a window of W rows. Everything is
float64, with the columns last so that each operation runs along them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_FLOOR = -345.0  # the product of two factors this small is still a normal float64
_TRUSTED = -280.0  # a column's total weight must be this far above what the floor adds
_DENSE_ENTRIES = 2**22


class Links(NamedTuple):
    """T(r', r) = N(r; intercept + slope r', variance) for r >= r', and else 0. Each (K - 1, N)."""

    intercept: Tensor
    slope: Tensor
    variance: Tensor


class Chains(NamedTuple):
    """The posterior of N columns, each a Markov chain down its boundaries."""

    log_z: Tensor
    """(N,)."""
    marginals: Tensor
    """(K, W, N)."""
    log_links: Tensor | None = None
    """(K - 1, N): E[log T], if pairs were asked for."""


def sum_product(unary: Tensor, starts: Tensor, links: Links, pairs: bool = False) -> Chains:
    """The posterior of each column, given finite (K, W, N) log-potentials.

    `starts` (K, N) holds each window's first row. It must not fall from one boundary to the next,
    so that some ordered choice of rows exists.
    """
    width = unary.shape[1]
    slope, variance = links.slope[:, None], links.variance[:, None]
    # With x and x' measured from the windows, (x - βx')² = β(x - x')² + (1-β)x² - β(1-β)x'².
    # The last two terms join the unaries, and T becomes a convolution: no W x W matrix is formed.
    above = _steps(width, unary) - width // 2
    middles = starts + width // 2
    offset = (middles[1:] - links.intercept - links.slope * middles[:-1])[:, None]
    below, gaps = above + offset, _steps(2 * width - 1, unary) - (width - 1)
    folded = unary.clone()
    folded[1:] -= (1 - slope) / (2 * variance) * below**2
    folded[:-1] += slope * (1 - slope) / (2 * variance) * above**2
    log_scale = -0.5 * (2 * math.pi * variance).log()
    kernels = log_scale - slope / (2 * variance) * (gaps + offset) ** 2
    kernels.masked_fill_(gaps < (starts[:-1] - starts[1:])[:, None], -math.inf)

    ceiling = folded.amax(dim=1).sum(dim=0) + kernels.amax(dim=1).sum(dim=0)
    results = _passes(folded, kernels, _scaled_message, pairs)
    (doubtful,) = torch.where(results[0] - ceiling < _TRUSTED)
    chunk = max(1, _DENSE_ENTRIES // width**2)
    for start in range(0, len(doubtful), chunk):
        columns = doubtful[start : start + chunk]
        exact = _passes(folded[..., columns], kernels[..., columns], _dense_message, pairs)
        for result, part in zip(results, exact, strict=True):
            result[..., columns] = part
    log_z, marginals, *paired = results
    if not pairs:
        return Chains(log_z, marginals)

    (expected_above,) = paired
    above_2 = (marginals[:-1] * above**2).sum(dim=1)
    below_2 = (marginals[1:] * below**2).sum(dim=1)
    cross = (marginals[1:] * below * (expected_above - width // 2)).sum(dim=1)
    slope, variance, log_scale = links.slope, links.variance, log_scale[:, 0]
    log_links = log_scale - (below_2 - 2 * slope * cross + slope**2 * above_2) / (2 * variance)
    return Chains(log_z, marginals, log_links)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)[:, None]


def _passes(
    unary: Tensor, kernels: Tensor, message: Callable[[Tensor, Tensor], Tensor], pairs: bool
) -> list[Tensor]:
    """log Z and the marginals. With `pairs`, also the expected place of the boundary above, given
    each place of this one."""
    arrived, back = torch.zeros_like(unary), torch.zeros_like(unary)
    for k, kernel in enumerate(kernels):
        arrived[k + 1] = message(unary[k] + arrived[k], kernel)
    for k in reversed(range(len(kernels))):
        back[k] = message(unary[k + 1] + back[k + 1], kernels[k].flip(0))
    sent = unary + arrived
    results = [sent[-1].logsumexp(dim=0), _exp_below_top(sent + back, dim=1)[0]]
    results[1].div_(results[1].sum(dim=1, keepdim=True))
    if pairs:
        log_places = _steps(unary.shape[1], unary).log1p()
        expected = torch.empty_like(unary[1:])
        for k, kernel in enumerate(kernels):
            expected[k] = (message(sent[k] + log_places, kernel) - arrived[k + 1]).expm1()
        results.append(expected)
    return results


def _exp_below_top(logs: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    top = logs.amax(dim=dim, keepdim=True)
    return (logs - top).clamp_(min=_FLOOR).exp_(), top


def _scaled_message(log_f: Tensor, log_kernel: Tensor) -> Tensor:
    """log Σ_i' f(i') kernel(i - i'), from (W, N) and (2W - 1, N), by plain multiplication."""
    (f, f_top), (kernel, kernel_top) = _exp_below_top(log_f), _exp_below_top(log_kernel)
    total = torch.zeros_like(f)
    shifted = kernel.unfold(0, len(f), 1).transpose(1, 2).unbind()
    for weight, taps in zip(f.unbind(), reversed(shifted), strict=True):
        total.addcmul_(taps, weight)
    return total.log_() + (f_top + kernel_top)


def _dense_message(log_f: Tensor, log_kernel: Tensor) -> Tensor:
    """The same in the log domain: slow, and right however the image and the prior disagree."""
    return (log_kernel.unfold(0, len(log_f), 1) + log_f.flip(0).T).logsumexp(dim=2)
