"""Data parallelism: each worker's share of a batch, the all-reduce, and the process group."""

import io
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hpc_retina.store.atomic import atomic_write, digest, has_appeared

T = TypeVar("T")

_POLL_S = 0.05


@dataclass(frozen=True)
class DistributedContext:
    """One worker's place among those of a run. With several, it needs `process_group`."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 reads the clock and the stop signal, and writes files."""
        return self.rank == 0

    def share(self, batch_size: int) -> slice:
        """This worker's rows of the global batch."""
        return slice(
            batch_size * self.rank // self.world_size,
            batch_size * (self.rank + 1) // self.world_size,
        )

    def all_reduce_mean(self, tensors: Sequence[Tensor], batch_size: int) -> None:
        """Replace means over this worker's share by means over the global batch, in place.

        One flat all-reduce serves any step, including gradient penalties and several optimisers,
        which DistributedDataParallel (DDP) gets wrong in some configurations.
        """
        if self.world_size > 1 and tensors:
            self.start_all_reduce_mean(tensors, batch_size)()

    def start_all_reduce_mean(
        self, tensors: Sequence[Tensor], batch_size: int
    ) -> Callable[[], None]:
        """Begin `all_reduce_mean` in the background. Call the result to finish it."""
        share = self.share(batch_size)
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        work = dist.all_reduce(flat.mul_((share.stop - share.start) / batch_size), async_op=True)

        def finish() -> None:
            work.wait()
            parts = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(list(tensors), list(map(Tensor.view_as, parts, tensors)))

        return finish

    def map(self, function: Callable[[T], np.ndarray], items: Sequence[T]) -> list[np.ndarray]:
        """`function` of each item, with the items divided among the workers.

        Every worker must call this with the same items, and each gets all of the results.
        """
        results = [function(item) for item in items[self.share(len(items))]]
        if self.world_size == 1:
            return results
        np.savez(packed := io.BytesIO(), *results, allow_pickle=False)
        archives = (np.load(io.BytesIO(data)) for data in self._all_gather(packed.getvalue()))
        return [array for archive in archives for array in archive.values()]

    def broadcast(self, value: int) -> int:
        """Rank 0's `value`. It travels between CPUs, so it does not wait for a GPU."""
        if self.world_size == 1:
            return value
        message = torch.tensor(value)
        dist.broadcast(message, src=0)
        return int(message)

    def barrier(self) -> None:
        """Wait until every worker has come this far."""
        if self.world_size > 1:
            dist.all_reduce(torch.zeros(1))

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
        if self.world_size == 1:
            return sorted(names)
        texts = self._all_gather("\n".join(names).encode())
        return sorted({name for text in texts for name in text.decode().splitlines()})

    def _all_gather(self, data: bytes) -> list[bytes]:
        """Every worker's `data`. torch's `all_gather_object` would unpickle what arrives."""
        lengths = torch.zeros(self.world_size, dtype=torch.long)
        lengths[self.rank] = len(data)
        dist.all_reduce(lengths)
        padded = torch.frombuffer(bytearray(data.ljust(int(lengths.max()) + 1)), dtype=torch.uint8)
        gathered = [torch.empty_like(padded) for _ in range(self.world_size)]
        dist.all_gather(gathered, padded)
        return [part[:n].numpy().tobytes() for part, n in zip(gathered, lengths, strict=True)]


@contextmanager
def process_group(
    distributed: DistributedContext, folder: Path, nccl: bool, timeout: timedelta
) -> Iterator[None]:
    """Set up torch's default process group, with its rendezvous in a new, shared `folder`."""
    store = FolderStore(folder, timeout)  # torch does not keep the Python object alive itself
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if nccl else "gloo",
        store=store,
        rank=distributed.rank,
        world_size=distributed.world_size,
        timeout=timeout,
    )
    yield
    dist.destroy_process_group()  # not after an error, when it could wait for a dead worker


class FolderStore(dist.Store):
    """torch's rendezvous store, as one file for each key in a folder of the job's owner.

    TCPStore answers anyone who can reach its port, and FileStore needs locks that some parallel
    filesystems lack. Only addresses pass through the store, and nothing in it is unpickled.
    """

    def __init__(self, folder: Path, timeout: timedelta) -> None:
        super().__init__()
        self._folder, self._timeout = folder, timeout

    def _file(self, key: str) -> Path:
        return self._folder / digest(key)

    def set(self, key: str, value: str | bytes) -> None:
        with atomic_write(self._file(key)) as scratch:
            scratch.write_bytes(value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def check(self, keys: list[str]) -> bool:
        return all(has_appeared(self._file(key)) for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self._timeout).total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Another worker's file never appeared in {self._folder}")
            time.sleep(_POLL_S)

    def delete_key(self, key: str) -> bool:
        existed = self.check([key])
        self._file(key).unlink(missing_ok=True)
        return existed

    def clone(self) -> "FolderStore":
        return self
