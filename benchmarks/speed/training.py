"""Whole trainings: what Ray costs, and what a second worker gains."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from inputs import Inputs
from timing import ONE_CORE, check, command, report

from hpc_retina.store.runs import read_metrics

# One local worker never uses Ray, so this takes the way that a Slurm job does.
ONE_WORKER_UNDER_RAY = """
import sys
from hpc_retina.cli.main import main
from hpc_retina.cluster import distributed_jobs as jobs, launch

def under_ray(context, job):
    node = jobs.Node(context.private, context.logs, jobs.local_resources(uses_torch=True), 1)
    assert jobs._supervise(context, job, node, lambda: False, 60, None) == "complete"
    context.finish(job)

launch.run_distributed_locally = under_ray
sys.exit(main(sys.argv[1:]))
"""


def rate_of(run: Path) -> float:
    """Images a second, after the first quarter of the run."""
    rates = [line["images_per_second"] for line in read_metrics(run) if "images_per_second" in line]
    return 1 / np.mean(1 / np.array(rates[len(rates) // 4 :]))


def ray(inputs: Inputs) -> None:
    words = ["train", "enhancer", "--preset", "cpu", "--data", inputs.large, "--batch-size", 16]
    images = inputs.amount(192, 32)
    words += ["--size", 128, "--images", images, "--validations", 1, "--where", "split=train"]

    def half(name: str) -> float:
        """One worker's work, with no Ray and nobody to wait for."""
        run = inputs.empty(name)
        command(*words, "--batch-size", 8, "--images", images // 2, "--out", run, env=ONE_CORE)
        return rate_of(run)

    rates = []
    for _ in range(inputs.amount(2, 1)):
        runs = [inputs.empty(name) for name in ("in-process", "ray-1", "ray-2")]
        command(*words, "--out", runs[0], env=ONE_CORE)
        subprocess.run(
            [sys.executable, "-c", ONE_WORKER_UNDER_RAY, *map(str, words), "--out", runs[1]],
            env=ONE_CORE | {"SLURM_CPUS_PER_TASK": "1"},
            check=True,
            capture_output=True,
        )
        two_cores = ONE_CORE | {"SLURM_CPUS_PER_TASK": "2"}
        command(*words, "--out", runs[2], "--workers", 2, env=two_cores)
        with ThreadPoolExecutor(2) as pool:
            apart = sum(pool.map(half, ("half-a", "half-b")))
        rates.append([*map(rate_of, runs), apart])
    alone, one, two, apart = np.transpose(rates)
    detail = f"{np.median(one):.1f} against {np.median(alone):.1f} images a second."
    report("One worker under Ray Train", one / alone, detail)
    report("Two one-core workers", two / one, f"{np.median(two):.1f} images a second.")
    report("Two separate trainings", apart / alone, "With no Ray and no waiting.")
    report("Two workers, of that", two / apart, "")
    same = len({(run / "model.safetensors").read_bytes() for run in runs[:2]}) == 1
    check("Models that differ with Ray", not same, 0)
