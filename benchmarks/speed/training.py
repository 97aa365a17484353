"""Whole trainings: what equal time buys, and what Ray costs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from inputs import Inputs, quietly
from timing import GPU, ONE_CORE, check, command, report

from hpc_retina.report.wording import interval
from hpc_retina.store.runs import read_metrics

BUDGET_S = 300
FLAGS = () if GPU else ("--batch-size", 4)  # or `ote-gan` would take a dozen steps in all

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


def quality(inputs: Inputs) -> None:
    data = inputs.eyeq(128)
    grader = inputs.run("grader", data, "cpu")
    goods = {"data": data, "where": "quality=good split=test"}
    degraded = quietly("degrade", **goods, out=inputs.out / "degraded")

    def trained(preset: str) -> tuple[Path, int, float]:
        words = ["train", "enhancer", "--data", data, "--preset", preset, "--size", 128, *FLAGS]
        words += ["--validations", 1, "--no-compile"]
        probe = inputs.empty(f"probe-{preset}")
        few = 640 if GPU else 64 if preset == "default" else 16
        command(*words, "--images", few, "--where", "split=train", "--out", probe, env=ONE_CORE)
        images, run = round(BUDGET_S * rate_of(probe)), inputs.empty(f"equal-{preset}")
        # With no val images nothing is selected, and all of the time goes into steps.
        command(*words, "--images", images, "--where", "split=train", "--out", run, env=ONE_CORE)
        return run, images, images / rate_of(run)

    def measure(run: Path, name: str, source: Path, where: str, **options: Any) -> dict[str, Any]:
        enhanced = quietly("enhance", run, data=source, where=where, out=inputs.empty("enhanced"))
        results = quietly("assess", enhanced, input=source, out=inputs.empty("results"), **options)
        return json.loads((results / "metrics.json").read_text())["measures"][name]

    presets = ("default", "ote-gan")
    with ThreadPoolExecutor(1 if GPU else 2) as pool:
        runs = list(pool.map(trained, presets))
    for preset, (run, images, took_s) in zip(presets, runs, strict=True):
        psnr = measure(run, "psnr", degraded, "", reference=data)
        rejects = "quality=reject split=test"
        converted = measure(run, "converted_ratio", data, rejects, quality_grader=grader)
        print(
            f"Quality, {preset}: {images:,} images in {took_s:.0f} s. "
            f"PSNR {interval(psnr['enhanced'], 1)} dB from {psnr['input']['value']:.1f}; converted "
            f"{interval(converted['enhanced'], 3)} from {converted['input']['value']:.3f}.",
            flush=True,
        )


def ray(inputs: Inputs) -> None:
    words = ["train", "enhancer", "--preset", "cpu", "--data", inputs.eyeq(128), "--batch-size", 16]
    words += ["--images", 480, "--validations", 1, "--where", "split=train"]

    def half(name: str) -> float:
        """One worker's work, with no Ray and nobody to wait for."""
        run = inputs.empty(name)
        command(*words, "--batch-size", 8, "--images", 240, "--out", run, env=ONE_CORE)
        return rate_of(run)

    rates = []
    for _ in range(5):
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
    report("One worker under Ray Train", one / alone, detail, least=0.95)
    report("Two one-core workers", two / one, f"{np.median(two):.1f} images a second.", least=1.7)
    report("Two separate trainings", apart / alone, "With no Ray and no waiting.")
    report("Two workers, of that", two / apart, "")
    same = len({(run / "model.safetensors").read_bytes() for run in runs[:2]}) == 1
    check("Models that differ with Ray", not same, 0)
