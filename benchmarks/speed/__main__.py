"""The speed benchmark:  python benchmarks/speed OUT [--data DATA] [--rows ROW...] [--brief]

OUT keeps the inputs that are made on the way, so a repeat goes straight to the timing. Without
--data, phantoms stand in for photographs, and some rows cannot run. Leave the machine idle.
"""

import argparse
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import commands
import memory
import reading
import release
import steps
import synthesis
import torch
import training
import vessel_gan
from inputs import Inputs
from threadpoolctl import threadpool_limits
from timing import DISAGREEMENTS, GPU

from hpc_retina.training.precision import has_fast_bfloat16

IN_BACKGROUND = {"memory": memory.memory}
"""It works in other processes, on the second core, and returns its lines."""
ON_ONE_CORE = {
    "ingest": reading.ingest,
    "steps": steps.steps,
    "presets": steps.presets,
    "bfloat16": steps.bfloat16,
    "release": release.release,
    "generate": synthesis.generate,
    "vessel-gan": vessel_gan.vessel_gan,
    "screen": synthesis.screen,
    "assess": synthesis.assess,
    "commands": commands.commands,
    "functions": commands.functions,
}
"""On a CPU, these are measured in CPU time."""
ALONE = {
    "batches": reading.batches,
    "loader": reading.resizing_loader,
    "start": commands.start,
    "ray": training.ray,
}
"""These are measured by the clock, so nothing runs beside them."""
ROWS = [*IN_BACKGROUND, *ON_ONE_CORE, *ALONE]
FAILED: list[str] = []

Row = Callable[[Inputs], list[str] | None]


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    bfloat16 = "with" if has_fast_bfloat16(torch.device("cpu")) else "without"
    gpu = torch.cuda.get_device_name() if GPU else "no GPU"
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {name} {bfloat16} bfloat16, {gpu}, torch {torch.__version__}"


def run(rows: Mapping[str, Row], chosen: list[str], inputs: Inputs) -> Iterator[str]:
    """Run the chosen rows, and give the text that is left to print after each."""
    for name in (name for name in rows if name in chosen):
        start = time.monotonic()
        try:
            lines = rows[name](inputs) or []
        except Exception:  # the other rows are still worth their minutes
            lines = [traceback.format_exc()]
            FAILED.append(name)
        yield "\n".join([*lines, f"({name} took {time.monotonic() - start:.0f} s)\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="laid out as HPC_RETINA_TEST_DATA is")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument(
        "--vessel-gan", type=Path, help="a trained run, since its weights decide how trees grow"
    )
    parser.add_argument("--brief", action="store_true", help="tiny sizes, to see that rows run")
    options, began = parser.parse_args(), time.monotonic()
    print(f"{hardware()}. Figures are medians, with the lowest and highest round.\n")
    inputs = Inputs(options.out, options.data, options.vessel_gan, options.brief)
    if not GPU:
        torch.set_num_threads(1)
        threadpool_limits(1)
    with ThreadPoolExecutor(1) as background:
        texts = background.submit(list, run(IN_BACKGROUND, options.rows, inputs))
        for text in run(ON_ONE_CORE, options.rows, inputs):
            print(text, flush=True)
    for text in chain(texts.result(), run(ALONE, options.rows, inputs)):
        print(text, flush=True)
    print(f"In all {(time.monotonic() - began) / 60:.1f} minutes.")
    if FAILED:
        sys.exit(f"These rows failed: {', '.join(FAILED)}.")
    if DISAGREEMENTS:
        sys.exit(f"The fast way and the plain way disagree: {'; '.join(DISAGREEMENTS)}.")
