"""The workers of one run. They hold the same networks and take each step together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """One worker's view. With more than one, torch's default process group must be up."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the leader reads the clock and the stop signal, and writes files."""
        return self.rank == 0

    def share(self, batch_size: int) -> slice:
        return slice(
            batch_size * self.rank // self.world_size,
            batch_size * (self.rank + 1) // self.world_size,
        )

    def all_reduce_mean(self, tensors: Sequence[Tensor], batch_size: int) -> None:
        """Replace means over this worker's share by means over the global batch, in place.

        One flat all-reduce serves any step, including gradient penalties and several optimisers,
        which DistributedDataParallel gets wrong in some configurations.
        """
        if self.world_size == 1 or not tensors:
            return
        share = self.share(batch_size)
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat.mul_((share.stop - share.start) / batch_size))
        parts = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(list(tensors), list(map(Tensor.view_as, parts, tensors)))

    def broadcast(self, decision: int) -> int:
        """The leader's `decision`. It travels between CPUs, so it does not wait for a GPU."""
        if self.world_size == 1:
            return decision
        message = torch.tensor(decision)
        dist.broadcast(message, src=0)
        return int(message)
