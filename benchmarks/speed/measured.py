"""Runs one command, and prints what it cost as JSON:  python measured.py [--stand-ins] WORD...

It needs a process of its own, for its peak memory and the time of its imports.
"""

import contextlib
import io
import json
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from hpc_retina.cli.main import main
from hpc_retina.registry import COMMANDS


def use_stand_ins() -> None:
    """Make `ingest` store noise instead of cropping, which takes 7 ms a file and keeps nothing."""
    import numpy as np

    from hpc_retina.ingest.fundus import job

    rng, read_photograph = np.random.default_rng(0), job.read_photograph

    def crop(image: Any, field: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.integers(50, 200, (size, size, 3), np.uint8), np.ones((size, size), bool)

    job.read_photograph = cache(read_photograph)  # the files are all alike
    job.crop_photograph = crop
    job.fingerprint = lambda image, fov: rng.bytes(64).hex()


def measure(words: list[str]) -> dict[str, float]:
    _ = COMMANDS[words[0]].function  # imports its modules
    imported_at, read = time.process_time(), psutil.Process().io_counters().read_chars
    with contextlib.redirect_stdout(io.StringIO()):
        if main(words):
            sys.exit(1)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "import_s": imported_at,
        "work_s": time.process_time() - imported_at,
        "peak_mb": int(status["VmHWM"].split()[0]) / 1024,
        "read_mb": (psutil.Process().io_counters().read_chars - read) / 1e6,
    }


if __name__ == "__main__":
    if "--stand-ins" in sys.argv:
        sys.argv.remove("--stand-ins")
        use_stand_ins()
    print(json.dumps(measure(sys.argv[1:])))
