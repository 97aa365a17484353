"""Variational inference of layer boundaries under a shape prior (Rathke, Schmidt, Schnörr 2014).

The posterior is approximated by q_c, one Markov chain down each column, times the Gaussian q_b
over whole shapes, whose mean is μ + x. Each is updated exactly in turn, so the objective J never
rises. B scans have K boundaries, R rows and M columns; φ is their (B, K, R, M) data term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hpc_retina.tasks.oct_layers.chains import Chains, Links, sum_product

REACH = 6.0
"""Standard deviations of the global factor that a boundary's window spans to either side."""

_MAX_ROUNDS = 30
_SETTLED_PX = 0.05
_COARSE_ROWS, _COARSE_COLUMNS = 128, 96


class Terms(NamedTuple):
    """J's terms for each boundary and column, (B, K, M). Its entropy is left out."""

    data: Tensor
    """-E[φ]."""
    shape: Tensor
    """-E[log T] - E[log N(c; m, s)]."""


class Columns(NamedTuple):
    """The posterior q_c over the rows of each column."""

    rows: Tensor
    """(B, K, M): each boundary's expected row, in order."""
    spread: Tensor
    """(B, K, M): its standard deviation."""
    log_z: Tensor
    """(B,): summed over the columns."""
    terms: Terms | None


class Inference:
    """Variational inference under one shape prior, whose matrices are factored once.

    No (KM, KM) matrix is formed.
    """

    def __init__(self, mean: Tensor, modes: Tensor, variance: float, coupling: float) -> None:
        """The prior's μ (K, M), W (K, M, q) and σ², and the coupling, alpha."""
        self.mean, self.modes, self.variance = mean.double(), modes.double(), variance
        w, count, rank = self.modes, len(mean), modes.shape[2]
        eye_k, eye_q = (torch.eye(n, dtype=w.dtype, device=w.device) for n in (count, rank))
        self.q = torch.linalg.inv(torch.einsum("kjp,kjq->pq", w, w) + variance * eye_q)
        wq = w @ self.q

        # The global factor N(c; μ - A x, s), where A = D⁻¹Λ - I = G - U Wᵀ.
        d_inverse = torch.linalg.inv((eye_k - torch.einsum("kjq,ljq->jkl", wq, w)) / variance)
        self.s = d_inverse.diagonal(dim1=1, dim2=2).T / coupling
        self.g = d_inverse / variance - eye_k
        self.u = _per_column(d_inverse, wq) / variance

        # H = Λ + AᵀS⁻¹A = B + Y C Yᵀ, with B block diagonal, is inverted by Woodbury's identity.
        u_s = self.u / self.s[..., None]
        self.b_inverse = torch.linalg.inv(eye_k / variance + self.g / self.s.T[:, None] @ self.g)
        y = torch.cat([w, _per_column(self.g, u_s)], dim=2)
        corner = torch.einsum("kjp,kjq->pq", self.u, u_s) - self.q / variance
        c = torch.cat([torch.cat([corner, -eye_q], 1), torch.cat([-eye_q, 0 * eye_q], 1)])
        self.b_y = _per_column(self.b_inverse, y)
        system = torch.block_diag(eye_q, eye_q) + c @ torch.einsum("kjp,kjq->pq", y, self.b_y)
        self.core = torch.linalg.solve(system, c)

        # The neighbour factor: the prior's conditional of a boundary, given the one above.
        self.v = (w**2).sum(dim=2) + variance
        shared = (w[1:] * w[:-1]).sum(dim=2)
        slope = shared / self.v[:-1]
        self.links = Links(
            self.mean[1:] - slope * self.mean[:-1], slope, self.v[1:] - slope * shared
        )
        self.thickness_variance = self.v[1:] + self.v[:-1] - 2 * shared

    def __call__(self, phi: Tensor, reach: float = REACH) -> Columns:
        """Alternate the updates until each scan's boundaries settle, whatever the others do."""
        x = self.update_shape(self.first_guess(phi))
        moving = torch.arange(len(phi), device=phi.device)
        rows = self.update_columns(phi, x, reach).rows
        for _ in range(_MAX_ROUNDS - 2):
            x[moving] = self.update_shape(rows)
            remaining = phi if len(moving) == len(phi) else phi[moving]
            before, rows = rows, self.update_columns(remaining, x[moving], reach).rows
            unsettled = (rows - before).abs().mean(dim=(1, 2)) >= _SETTLED_PX
            moving, rows = moving[unsettled], rows[unsettled]
            if not len(moving):
                break
        return self.update_columns(phi, x, reach, terms=True)

    def first_guess(self, phi: Tensor) -> Tensor:
        """(B, K, M) rows from each column alone, found on a coarse grid over the whole scan.

        The mean shape would not do: it can be tens of pixels off, and the optimum is local.
        """
        width = phi.shape[3]
        wide = math.ceil(width / _COARSE_COLUMNS)

        def pooled(values: Tensor) -> Tensor:
            return F.avg_pool2d(values[None], (1, wide), ceil_mode=True)[0]

        coarse, tall, centres = _coarse_rows(phi)
        coarse = F.avg_pool2d(coarse, (1, wide), ceil_mode=True).double()
        coarse[:, 0] -= (centres - pooled(self.mean)[0]) ** 2 / (2 * pooled(self.v)[0])
        chains = self._by_thickness(coarse, tall, pooled)
        rows = (chains.marginals * centres).sum(dim=1).unflatten(1, (len(phi), -1)).transpose(0, 1)
        return F.interpolate(rows, scale_factor=float(wide), mode="linear")[..., :width]

    def fit_anywhere(self, phi: Tensor, every: int) -> Tensor:
        """(B,): the coarse log Z of a retina at any depth, from φ at `every`-th column."""
        coarse, tall, _ = _coarse_rows(phi)
        chains = self._by_thickness(coarse.double(), tall, lambda values: values[:, ::every])
        return chains.log_z.view(len(phi), -1).mean(dim=1)

    def _by_thickness(self, coarse: Tensor, tall: int, thin: Callable[[Tensor], Tensor]) -> Chains:
        """Sum-product over cells of `tall` rows, knowing only how thick each layer tends to be."""
        thickness = thin(self.mean.diff(dim=0)).repeat(1, len(coarse)) / tall
        variance = thin(self.thickness_variance).repeat(1, len(coarse)) / tall**2 + 1 / 6
        unary = _columns_last(coarse)
        starts = torch.zeros_like(unary[:, 0], dtype=torch.long)
        return sum_product(unary, starts, Links(thickness, torch.ones_like(variance), variance))

    def predicted(self, x: Tensor) -> Tensor:
        """m = μ - A x: where the prior expects each column's boundaries, given all the others."""
        weights = torch.einsum("kjq,bkj->bq", self.modes, x)
        local = torch.einsum("jkl,blj->bkj", self.g, x)
        return self.mean - local + torch.einsum("kjq,bq->bkj", self.u, weights)

    def update_shape(self, rows: Tensor) -> Tensor:
        """q_b: the x that solves H x = -AᵀS⁻¹(e - μ), for (B, K, M) expected rows e."""
        scaled = (rows - self.mean) / self.s
        weights = torch.einsum("kjq,bkj->bq", self.u, scaled)
        right = torch.einsum("kjq,bq->bkj", self.modes, weights)
        right = right - torch.einsum("jkl,blj->bkj", self.g, scaled)
        weights = torch.einsum("kjq,bkj->bq", self.b_y, right) @ self.core.T
        plain = torch.einsum("jkl,blj->bkj", self.b_inverse, right)
        return plain - torch.einsum("kjq,bq->bkj", self.b_y, weights)

    def update_columns(
        self, phi: Tensor, x: Tensor, reach: float = REACH, terms: bool = False
    ) -> Columns:
        """q_c, given q_b. An infinite `reach` keeps every row."""
        scans, count, height, _ = phi.shape
        width = min(height, 2 * math.ceil(min(height, reach * self.s.max().item() ** 0.5)) + 1)
        centres = self.predicted(x)
        starts = (centres.round().long() - width // 2).clamp(0, height - width).cummax(dim=1).values
        places = starts[:, :, None] + torch.arange(width, device=phi.device)[:, None]
        data, rows = (_columns_last(part).double() for part in (phi.gather(2, places), places))
        s = self.s.repeat(1, scans)[:, None]
        log_global = -0.5 * ((rows - _columns_last(centres[:, :, None])) ** 2 / s)
        log_global -= 0.5 * (2 * math.pi * s).log()
        links = Links(*(part.repeat(1, scans) for part in self.links))
        chains = sum_product(data + log_global, rows[:, 0].long(), links, pairs=terms)

        def per_scan(values: Tensor) -> Tensor:
            return values.view(count, scans, -1).transpose(0, 1)

        def expected(values: Tensor) -> Tensor:
            return (chains.marginals * values).sum(dim=1)

        objective_terms = None
        if chains.log_links is not None:
            shape = -expected(log_global) - F.pad(chains.log_links, (0, 0, 1, 0))
            objective_terms = Terms(per_scan(-expected(data)), per_scan(shape))
        means = expected(rows)
        spread = expected((rows - means[:, None]) ** 2).sqrt()
        ordered = means.cummax(dim=0).values  # they are in order already, but for rounding
        log_z = chains.log_z.view(scans, -1).sum(dim=1)
        return Columns(per_scan(ordered), per_scan(spread), log_z, objective_terms)

    def objective(self, columns: Columns, x: Tensor) -> Tensor:
        """J for each scan, less a constant of the model, where `columns` was updated from `x`."""
        weights = torch.einsum("kjq,bkj->bq", self.modes, x)
        distance = (x**2).sum(dim=(1, 2)) - (weights @ self.q * weights).sum(dim=1)
        return distance / (2 * self.variance) - columns.log_z


def _coarse_rows(phi: Tensor) -> tuple[Tensor, int, Tensor]:
    """The best φ in each cell of rows, the cells' height, and their (cells, 1) middle rows."""
    tall = math.ceil(phi.shape[2] / _COARSE_ROWS)
    padded = F.pad(phi, (0, 0, 0, -phi.shape[2] % tall), value=-math.inf)
    coarse = padded.unflatten(2, (-1, tall)).amax(dim=3)
    cells = torch.arange(coarse.shape[2], dtype=torch.float64, device=phi.device)[:, None]
    return coarse, tall, tall * cells + (tall - 1) / 2


def _per_column(blocks: Tensor, matrix: Tensor) -> Tensor:
    """A block-diagonal matrix, as (M, K, K), times one of (K, M, q)."""
    return torch.einsum("jkl,ljq->kjq", blocks, matrix).contiguous()


def _columns_last(values: Tensor) -> Tensor:
    """(B, K, W, M) as (K, W, B M)."""
    return values.permute(1, 2, 0, 3).flatten(2)
