"""Calling a function in a new process that never outlives this one.

Unlike multiprocessing, this does not import the user's script again, and it sets the child's
environment before torch or Ray can read it.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import IO

import psutil

from hpc_retina.config.profiles import GPUS_VARIABLE
from hpc_retina.store.atomic import has_appeared


@dataclass(frozen=True)
class Resources:
    """What a job may use on one machine."""

    cpus: int
    gpus: tuple[str, ...]
    """As CUDA_VISIBLE_DEVICES names them."""
    memory_bytes: int


def local_resources(uses_torch: bool) -> Resources:
    """The CPUs, GPUs and memory of this Slurm job on this node, or else of the whole machine."""
    env, process = os.environ, psutil.Process()
    cpus = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    cpus = int(env.get("SLURM_CPUS_PER_TASK") or env.get("SLURM_CPUS_ON_NODE") or cpus)
    memory_bytes = int(env.get("SLURM_MEM_PER_NODE", 0)) * 2**20 or psutil.virtual_memory().total
    return Resources(cpus, _gpus() if uses_torch else (), memory_bytes)


def _gpus() -> tuple[str, ...]:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names == "" and not int(os.environ.get(GPUS_VARIABLE) or 0):
        return ()  # without the seconds that importing torch takes
    from hpc_retina.training.gpus import usable_gpus

    count = usable_gpus()
    return tuple(names.split(",")[:count] if names else map(str, range(count)))


def thread_limits(threads: int) -> dict[str, str]:
    """The environment variables that hold torch and numpy to so many threads."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(names, str(max(1, threads)))


_WATCH_INTERVAL_S = 0.5


@contextmanager
def catching(*signals: signal.Signals) -> Iterator[set[int]]:
    """Yield the set of those of `signals` that have arrived. A second Ctrl-C acts at once."""
    arrived: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        arrived.add(number)

    # Only the main thread can have handlers.
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in signals if on_main}
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def watch(file: Path) -> Callable[[], bool]:
    """Whether `file` has appeared, without asking a shared filesystem at every step."""
    next_look, seen = 0.0, False

    def appeared() -> bool:
        nonlocal next_look, seen
        if not seen and time.monotonic() >= next_look:
            next_look, seen = time.monotonic() + _WATCH_INTERVAL_S, has_appeared(file)
        return seen

    return appeared


_BLOCKED_SIGNALS = {signal.SIGTERM, signal.SIGUSR2}


@contextmanager
def child(
    function: Callable[[], object],
    env: Mapping[str, str],
    output: IO[bytes] | None = None,
    scratch: Sequence[Path] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `function`. Leaving the block ends its process and all that it started.

    The folders `scratch` are removed then, or by the child if this process is killed.
    """
    # Slurm can signal every descendant of a task. Blocked signals stay blocked through exec, and
    # no handler of Ray's can undo that, so the task alone decides when its children stop.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
    try:
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**env, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert process.stdin
    with process:
        try:
            process.stdin.write(pickle.dumps((function, scratch)))
            process.stdin.flush()
            yield process
        finally:
            _kill_tree(process.pid, scratch)


def _kill_tree(pid: int, scratch: Sequence[Path]) -> None:
    """Kill the descendants, which may have left the process group, and then the group."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve() -> None:
    function, scratch = pickle.load(sys.stdin.buffer)

    def die_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent's end closes, however it died
        _kill_tree(os.getpid(), scratch)

    threading.Thread(target=die_with_parent, daemon=True).start()
    function()


if __name__ == "__main__":
    _serve()
