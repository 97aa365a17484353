"""Rounds in which the contenders take turns, so that a slow spell of the machine meets all."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

COMMAND = str(Path(sys.executable).with_name("hpc-retina"))
ONE_CORE = os.environ | {"OMP_NUM_THREADS": "1"}
GPU = torch.cuda.is_available()
DISAGREEMENTS: list[str] = []


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    start = clock()
    work()
    wait()
    return clock() - start


def race(
    rounds: int,
    works: Mapping[str, Callable[[], object]],
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, np.ndarray]:
    times = np.array([[seconds(work, clock) for work in works.values()] for _ in range(rounds)])
    return dict(zip(works, times.T, strict=True))


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.3g} ({np.min(values):.3g} to {np.max(values):.3g})"


def report(
    name: str, values: np.ndarray, detail: str, least: float = 0, most: float = np.inf
) -> None:
    verdict = "met" if least <= np.median(values) <= most else "MISSED"
    target = f"at least {least:g}" if least else f"at most {most:g}"
    judged = f"; {target}: {verdict}" if least or most < np.inf else ""
    print(f"{name}: {spread(values)}{judged}. {detail}", flush=True)


def check(what: str, difference: float, tolerance: float) -> None:
    print(f"    {what}: {difference:.2g}; tolerance {tolerance:g}", flush=True)
    if not difference <= tolerance:
        DISAGREEMENTS.append(what)


def command(*words: object, env: Mapping[str, str] | None = None) -> None:
    subprocess.run([COMMAND, *map(str, words)], check=True, stdout=subprocess.DEVNULL, env=env)
