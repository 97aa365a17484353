"""Checkpoints: saving a run's state, and resuming from the newest one that is whole."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from hpc_retina.console import say
from hpc_retina.errors import DamagedFile, UserError
from hpc_retina.store.runs import CHECKPOINTS
from hpc_retina.store.tensors import read_tensors, write_tensors
from hpc_retina.training.distributed import DistributedContext
from hpc_retina.training.state import Counters, TrainState

_KEEP = 2  # one to spare, in case the newest is damaged
_NONE = -1


def checkpoint_path(run: Path, images_seen: int) -> Path:
    return run / CHECKPOINTS / f"{images_seen:012}.safetensors"


def saved(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    return sorted((run / CHECKPOINTS).glob("[0-9]" * 12 + ".safetensors"))


def saved_images(run: Path) -> int:
    """How far a run would resume from."""
    return max((int(path.stem) for path in saved(run)), default=0)


class CheckpointWriter:
    """Writes checkpoints in a background thread, so that training waits only for a copy."""

    def __init__(self, run: Path) -> None:
        self._run, self._thread = run, ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, state: TrainState) -> None:
        self.wait()
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in state.tensors().items()}
        self._writing = self._thread.submit(self._write, tensors, asdict(state.counters))

    def _write(self, tensors: dict[str, Tensor], counters: dict[str, Any]) -> None:
        path = checkpoint_path(self._run, counters["images_seen"])
        write_tensors(path, "checkpoint", tensors, {"counters": counters})
        for old in saved(self._run)[:-_KEEP]:
            old.unlink()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Return when the last checkpoint is on disk, or raise what kept it from there."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()


def last_counters(run: Path) -> Counters:
    return Counters(**read_tensors(saved(run)[-1], "checkpoint")[1]["counters"])


def resume(run: Path, state: TrainState, distributed: DistributedContext) -> bool:
    """Restore the newest whole checkpoint, if the run has any."""
    # Rank 0 chooses, since nodes can see a network filesystem at different moments.
    images_seen = distributed.broadcast(
        _restore_newest(run, state) if distributed.is_main else _NONE
    )
    if images_seen != _NONE and not distributed.is_main:
        _restore(checkpoint_path(run, images_seen), state)
    return images_seen != _NONE


def _restore(path: Path, state: TrainState) -> None:
    tensors, header = read_tensors(path, "checkpoint")
    state.restore(tensors, header["counters"])


def _restore_newest(run: Path, state: TrainState) -> int:
    damaged: list[Path] = []
    for path in reversed(saved(run)):
        try:
            _restore(path, state)
        except DamagedFile as error:
            say(f"{error} Trying the checkpoint before it.")
            damaged.append(path)
            continue
        for bad in damaged:
            bad.rename(bad.with_suffix(".damaged"))
        return state.counters.images_seen
    if damaged:
        raise UserError(
            f"Every checkpoint in {run / CHECKPOINTS} is damaged.\n"
            "Restore one from a backup, or delete them to train from the start."
        )
    return _NONE
