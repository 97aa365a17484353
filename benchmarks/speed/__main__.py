"""Each piece of work beside the plain way to do it:  python benchmarks/speed OUT [--data DATA]

OUT keeps the inputs that are made on the way, so a repeat goes straight to the timing. Without
--data, phantoms stand in for photographs. Leave the machine idle.
"""

import argparse
import os
import platform
import sys
from pathlib import Path

import commands
import reading
import steps
import torch
import training
from inputs import Inputs
from timing import DISAGREEMENTS

ROWS = {
    "ingest": reading.ingest,
    "batches": reading.batches,
    "loader": reading.resizing_loader,
    "steps": steps.steps,
    "bfloat16": steps.bfloat16,
    "quality": training.quality,
    "ray": training.ray,
    "generate": commands.generate,
    "assess": commands.assess,
    "start": commands.start,
    "tenfold": commands.tenfold,
    "memory": commands.memory,
}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{len(os.sched_getaffinity(0))} cores of {name}, {gpu}, torch {torch.__version__}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="laid out as HPC_RETINA_TEST_DATA is")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    print(f"{hardware()}. Ratios are medians, with the lowest and highest round.")
    inputs = Inputs(options.out.absolute(), options.data and options.data.absolute())
    for row in options.rows:
        ROWS[row](inputs)
    if DISAGREEMENTS:
        sys.exit(f"The fast way and the plain way disagree: {'; '.join(DISAGREEMENTS)}.")
