"""Rounds in which the contenders take turns, so that a slow spell of the machine meets all."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

COMMAND = str(Path(sys.executable).with_name("hpc-retina"))
ONE_CORE = os.environ | {"OMP_NUM_THREADS": "1"}
GPU = torch.cuda.is_available()
CLOCK = time.perf_counter if GPU else time.process_time
DISAGREEMENTS: list[str] = []


def seconds(work: Callable[[], object], clock: Callable[[], float] = CLOCK) -> float:
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    start = clock()
    work()
    wait()
    return clock() - start


def race(
    rounds: int,
    works: Mapping[str, Callable[[], object]],
    clock: Callable[[], float] = CLOCK,
) -> dict[str, np.ndarray]:
    times = np.array([[seconds(work, clock) for work in works.values()] for _ in range(rounds)])
    return dict(zip(works, times.T, strict=True))


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.3g} ({np.min(values):.3g} to {np.max(values):.3g})"


def report(name: str, values: np.ndarray, detail: str) -> None:
    print(f"{name}: {spread(values)}. {detail}", flush=True)


def check(what: str, difference: float, tolerance: float) -> None:
    print(f"    {what}: {difference:.2g}; tolerance {tolerance:g}", flush=True)
    if not difference <= tolerance:
        DISAGREEMENTS.append(what)


def command(*words: object, env: Mapping[str, str] | None = None) -> None:
    subprocess.run([COMMAND, *map(str, words)], check=True, stdout=subprocess.DEVNULL, env=env)


def script(name: str, words: Sequence[object], folder: Path, **env: str) -> dict[str, float]:
    """Run a script of this benchmark on one core, in `folder`. It prints its result as JSON."""
    line = [sys.executable, str(Path(__file__).with_name(name)), *map(str, words)]
    printed = subprocess.check_output(line, cwd=folder, env=ONE_CORE | env, text=True)
    return json.loads(printed.splitlines()[-1])


def measured(words: Sequence[object], folder: Path, **env: str) -> dict[str, float]:
    """What one command costs, as `measured.py` gives it."""
    return script("measured.py", words, folder, **env)
