"""Averaging gradients between workers while the backward pass is still computing others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

BUCKET_BYTES = 2**22
"""Gradients travel in buckets of at least this size, since each all-reduce has a fixed cost."""

StartReduction = Callable[[Sequence[Tensor]], Callable[[], None]]
"""Begins to average some tensors in place, and returns a function that finishes that."""


class OverlappedReduction:
    """One backward pass's gradients, sent a bucket at a time as they become ready.

    Buckets leave in a fixed order, from the last parameters to the first. So workers agree on the
    order even if one of them computes its gradients in another, or has none for some parameter.
    """

    def __init__(
        self,
        totals: Sequence[Tensor],
        accumulate: Callable[[list[Tensor], list[Tensor]], object],
        start: StartReduction,
    ) -> None:
        """`accumulate` puts new gradients into their `totals`, which are then averaged."""
        self._totals, self._accumulate, self._start = totals, accumulate, start
        self._unsent = _buckets(totals)
        self._ready: dict[int, Tensor] = {}
        self._under_way: list[Callable[[], None]] = []

    @contextmanager
    def watching(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Send gradients as the block computes them. A gradient penalty's must come before it."""
        with ExitStack() as hooks:
            for index, parameter in enumerate(parameters):
                hooks.enter_context(parameter.register_hook(partial(self._receive, index)))
            yield

    def finish(self, gradients: Sequence[Tensor]) -> None:
        """Send the rest of the pass's `gradients`, and wait for all averages."""
        self._ready = dict(enumerate(gradients))
        self._send_ready()
        for finish in self._under_way:
            finish()

    def _receive(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._ready[index] = gradient
            self._send_ready()

    def _send_ready(self) -> None:
        while self._unsent and all(index in self._ready for index in self._unsent[-1]):
            bucket = self._unsent.pop()
            totals = [self._totals[index] for index in bucket]
            self._accumulate(totals, [self._ready[index] for index in bucket])
            self._under_way.append(self._start(totals))


def _buckets(tensors: Sequence[Tensor]) -> list[range]:
    """Runs of indices, in their order. They are filled from the end, so the first may be small."""
    buckets, stop, size = [], len(tensors), 0
    for index in reversed(range(len(tensors))):
        size += tensors[index].nbytes
        if size >= BUCKET_BYTES or index == 0:
            buckets.append(range(index, stop))
            stop, size = index, 0
    return buckets[::-1]
