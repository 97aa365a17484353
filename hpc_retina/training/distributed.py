"""The workers of one run. They hold the same networks and take each step together."""

from collections.abc import Mapping, Sequence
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

    def mean_losses(
        self, steps: Sequence[Mapping[str, Tensor]], batch_size: int
    ) -> dict[str, float]:
        """Each loss's mean over those steps and workers that have it."""
        names = self._all_names({name for losses in steps for name in losses})
        sums = torch.zeros(len(names), device=self.device)
        for index, name in enumerate(names):
            if values := [losses[name].detach().float() for losses in steps if name in losses]:
                sums[index] = torch.stack(values).sum()
        counts = sums.new_tensor([sum(name in losses for losses in steps) for name in names])
        self.all_reduce_mean([sums, counts], batch_size)
        return dict(zip(names, (sums / counts).tolist(), strict=True))

    def _all_names(self, names: set[str]) -> list[str]:
        """The union of every worker's `names`. They travel as text, so nothing is unpickled."""
        if self.world_size == 1:
            return sorted(names)
        text = "\n".join(names).encode()
        longest = torch.tensor(len(text) + 1)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        own = torch.tensor(list(text.ljust(int(longest), b"\n")), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(gathered, own)
        return sorted(set(torch.cat(gathered).numpy().tobytes().decode().splitlines()) - {""})
